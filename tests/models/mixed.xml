<!-- Free bodies between a mounted arm and a floating robot, some of them inside frames. -->
<mujoco>
  <option timestep="0.004" integrator="implicitfast"/>
  <default>
    <geom type="box" size="0.03 0.05 0.08" contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <body name="first" pos="1 0 1">
      <freejoint/>
      <geom pos="0.02 0 0.01"/>
    </body>
    <frame pos="0 1 1" euler="0 20 70">
      <body name="boom">
        <joint name="slew" axis="1 0 0"/>
        <geom/>
        <body name="load" pos="0.2 0 0">
          <joint name="swivel" type="ball"/>
          <geom pos="0 0 -0.1"/>
        </body>
      </body>
      <body name="second" pos="0 1 0">
        <freejoint/>
        <geom/>
      </body>
    </frame>
    <body name="marker" mocap="true" pos="0 0 3"/>
    <body name="trunk" pos="-1 0 1">
      <freejoint/>
      <geom/>
      <body name="leg" pos="0.2 0 0">
        <joint name="hip" type="ball"/>
        <geom pos="0.1 0 0"/>
        <body name="foot" pos="0.2 0 0">
          <joint name="spring" type="slide" stiffness="30"/>
          <geom/>
        </body>
      </body>
    </body>
    <body name="door" pos="0 -1 1">
      <joint name="hinge"/>
      <geom pos="0.1 0 0"/>
    </body>
    <body name="last" pos="2 2 1">
      <freejoint/>
      <geom/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="spring"/>
  </actuator>
</mujoco>
