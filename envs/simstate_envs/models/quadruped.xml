<!--
  A 12 kg quadruped that faces along x. With all joints at zero its legs hang straight down.
  It has no actuators: the task adds servos. Its links hit the ground and objects, but not each other.
-->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <default>
    <joint axis="0 1 0" damping="0.05" actuatorfrcrange="-25 25"/>
    <geom contype="1" conaffinity="0" rgba="0.88 0.89 0.92 1"/>
    <default class="roll">
      <joint axis="1 0 0" range="-0.7 0.7"/>
    </default>
    <default class="pitch">
      <joint range="-1 2.6"/>
    </default>
    <default class="knee">
      <joint range="-2.6 -0.4" actuatorfrcrange="-35 35"/>
    </default>
    <default class="hip">
      <geom type="cylinder" size="0.045 0.035" zaxis="0 1 0" mass="0.6" contype="0" rgba="0.25 0.27 0.3 1"/>
    </default>
    <default class="thigh">
      <geom type="capsule" size="0.024" fromto="0 0 0 0 0 -0.2" mass="0.7"/>
    </default>
    <default class="shin">
      <geom type="capsule" size="0.013" fromto="0 0 0 0 0 -0.17" mass="0.15" rgba="0.25 0.27 0.3 1"/>
    </default>
    <default class="foot">
      <geom type="sphere" size="0.022" mass="0.05" rgba="0.95 0.6 0.15 1"/>
    </default>
  </default>
  <worldbody>
    <body name="trunk" pos="0 0 0.45">
      <freejoint/>
      <geom type="box" size="0.24 0.07 0.05" mass="6" rgba="0.15 0.45 0.8 1"/>
      <site name="imu"/>
      <body name="front_left_hip" pos="0.2 0.06 0">
        <joint name="front_left_roll" class="roll"/>
        <geom class="hip" pos="0 0.03 0"/>
        <body name="front_left_thigh" pos="0 0.085 0">
          <joint name="front_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_left_shin" pos="0 0 -0.2">
            <joint name="front_left_knee" class="knee"/>
            <geom class="shin"/>
            <body name="front_left_foot" pos="0 0 -0.2">
              <geom class="foot"/>
            </body>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.2 -0.06 0">
        <joint name="front_right_roll" class="roll"/>
        <geom class="hip" pos="0 -0.03 0"/>
        <body name="front_right_thigh" pos="0 -0.085 0">
          <joint name="front_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_right_shin" pos="0 0 -0.2">
            <joint name="front_right_knee" class="knee"/>
            <geom class="shin"/>
            <body name="front_right_foot" pos="0 0 -0.2">
              <geom class="foot"/>
            </body>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.2 0.06 0">
        <joint name="rear_left_roll" class="roll"/>
        <geom class="hip" pos="0 0.03 0"/>
        <body name="rear_left_thigh" pos="0 0.085 0">
          <joint name="rear_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_left_shin" pos="0 0 -0.2">
            <joint name="rear_left_knee" class="knee"/>
            <geom class="shin"/>
            <body name="rear_left_foot" pos="0 0 -0.2">
              <geom class="foot"/>
            </body>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.2 -0.06 0">
        <joint name="rear_right_roll" class="roll"/>
        <geom class="hip" pos="0 -0.03 0"/>
        <body name="rear_right_thigh" pos="0 -0.085 0">
          <joint name="rear_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_right_shin" pos="0 0 -0.2">
            <joint name="rear_right_knee" class="knee"/>
            <geom class="shin"/>
            <body name="rear_right_foot" pos="0 0 -0.2">
              <geom class="foot"/>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <keyframe>
    <key name="stand" qpos="0 0 0.315 1 0 0 0  0 0.75 -1.5  0 0.75 -1.5  0 0.75 -1.5  0 0.75 -1.5"/>
  </keyframe>
</mujoco>
