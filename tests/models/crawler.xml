<!-- A floating base whose mass is off its origin, with two joints. -->
<mujoco>
  <default>
    <joint damping="0.1" range="-60 60"/>
    <geom type="capsule" size="0.03"/>
  </default>
  <worldbody>
    <body name="trunk" pos="0 -2 0.12">
      <freejoint/>
      <geom type="sphere" size="0.1" pos="0.05 0.02 0"/>
      <body name="thigh" pos="0.2 0 0">
        <joint name="hip" axis="0 1 0"/>
        <geom fromto="0 0 0 0.2 0 0"/>
        <body name="shin" pos="0.2 0 0">
          <joint name="knee" axis="0 0 1"/>
          <geom fromto="0.07 0 0 0.2 0 0"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="knee"/>
    <motor joint="hip"/>
  </actuator>
</mujoco>
