<!-- Several top-level bodies: a bench, a puck that rests on it, a free ball, and a marker. -->
<mujoco>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1"/>
    <frame pos="1 0 0" euler="0 0 90">
      <body name="bench" pos="0 0 0.2">
        <geom type="box" size="0.3 0.3 0.2"/>
      </body>
      <body name="ball" pos="1 0 0.1">
        <freejoint/>
        <geom size="0.1"/>
      </body>
      <body name="puck" pos="0.1 0 0.45">
        <joint name="drop" type="slide" axis="0 0 1"/>
        <geom size="0.05"/>
      </body>
    </frame>
    <body name="marker" mocap="true" pos="0 0 2"/>
  </worldbody>
</mujoco>
