<!-- A 1 kg cart on a rail, with a 1 m pole that points up at angle zero. Nothing collides. -->
<mujoco model="cartpole">
  <default>
    <geom contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <body name="rail" pos="0 0 1.2">
      <geom type="box" size="3.2 0.015 0.015" rgba="0.35 0.37 0.42 1"/>
      <body name="cart">
        <joint name="slider" type="slide" axis="1 0 0" range="-3 3" damping="0.05"/>
        <geom type="box" size="0.18 0.09 0.06" mass="1" rgba="0.15 0.45 0.8 1"/>
        <body name="pole" pos="0 -0.12 0">
          <joint name="hinge" axis="0 1 0" damping="0.001"/>
          <geom type="capsule" fromto="0 0 0 0 0 1" size="0.025" mass="0.1" rgba="0.95 0.6 0.15 1"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="push" joint="slider" gear="15" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
