<!-- A fixed base away from the origin, with one joint of each kind. -->
<mujoco>
  <default>
    <joint damping="0.05"/>
    <geom type="capsule" size="0.03" contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <body name="base" pos="0 2 0.5" euler="0 0 30">
      <geom type="sphere" size="0.1"/>
      <body name="carriage" pos="0 0 0.3">
        <joint name="lift" type="slide" axis="0 0 1" range="-1 1" damping="0"/>
        <geom type="sphere" size="0.05" mass="1"/>
        <body name="boom" pos="0.1 0 0">
          <joint name="swing" axis="0 0 1"/>
          <geom fromto="0 0 0 0.4 0 0" mass="0.5"/>
          <body name="hook" pos="0.4 0 0">
            <joint name="swivel" type="ball"/>
            <geom fromto="0 0 0 0 0 -0.2" mass="0.5"/>
            <body name="tip" pos="0 0 -0.2" euler="20 0 0"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="hoist" joint="lift"/>
    <general name="slew" joint="swing" dyntype="filter" dynprm="0.05"/>
  </actuator>
</mujoco>
