<!--
  A 32 kg humanoid of 1.3 m that faces along x, with 21 joints. With all at zero it stands straight.
  It has no actuators: the task adds servos. Its limbs and trunk hit the ground and each other.
-->
<mujoco model="humanoid">
  <compiler angle="radian"/>
  <default>
    <joint damping="0.05"/>
    <geom rgba="0.15 0.45 0.8 1"/>
    <default class="strong">
      <joint actuatorfrcrange="-90 90"/>
    </default>
    <default class="ankle">
      <joint actuatorfrcrange="-50 50"/>
    </default>
    <default class="arm">
      <joint actuatorfrcrange="-25 25"/>
    </default>
    <default class="motor">
      <geom size="0.045" mass="0.9" contype="0" conaffinity="0" rgba="0.25 0.27 0.3 1"/>
    </default>
    <default class="limb">
      <geom type="capsule" rgba="0.88 0.89 0.92 1"/>
    </default>
    <default class="sole">
      <geom type="capsule" size="0.018" mass="0.25" rgba="0.95 0.6 0.15 1"/>
    </default>
  </default>
  <worldbody>
    <body name="pelvis" pos="0 0 0.76">
      <freejoint/>
      <geom type="capsule" size="0.06" fromto="0 -0.05 0 0 0.05 0" mass="4"/>
      <site name="imu"/>
      <body name="left_hip" pos="0 0.09 -0.06">
        <joint name="left_hip_pitch" class="strong" axis="0 1 0" range="-2 1"/>
        <geom class="motor"/>
        <body name="left_hip_swivel">
          <joint name="left_hip_roll" class="strong" axis="1 0 0" range="-0.4 0.8"/>
          <geom class="motor"/>
          <body name="left_thigh">
            <joint name="left_hip_yaw" class="strong" axis="0 0 1" range="-0.8 0.8"/>
            <geom class="limb" size="0.05" fromto="0 0 -0.07 0 0 -0.26" mass="2.2"/>
            <body name="left_shin" pos="0 0 -0.32">
              <joint name="left_knee" axis="0 1 0" range="-0.05 2.4" actuatorfrcrange="-130 130"/>
              <geom class="motor" size="0.05" mass="0.8"/>
              <geom class="limb" size="0.038" fromto="0 0 -0.06 0 0 -0.25" mass="1"/>
              <body name="left_ankle" pos="0 0 -0.32">
                <joint name="left_ankle_pitch" class="ankle" axis="0 1 0" range="-0.9 0.6"/>
                <geom class="motor" size="0.033" mass="0.2"/>
                <body name="left_foot">
                  <joint name="left_ankle_roll" class="ankle" axis="1 0 0" range="-0.35 0.35"/>
                  <geom class="sole" fromto="-0.05 0.025 -0.035 0.12 0.025 -0.035"/>
                  <geom class="sole" fromto="-0.05 -0.025 -0.035 0.12 -0.025 -0.035"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
      <body name="right_hip" pos="0 -0.09 -0.06">
        <joint name="right_hip_pitch" class="strong" axis="0 1 0" range="-2 1"/>
        <geom class="motor"/>
        <body name="right_hip_swivel">
          <joint name="right_hip_roll" class="strong" axis="1 0 0" range="-0.8 0.4"/>
          <geom class="motor"/>
          <body name="right_thigh">
            <joint name="right_hip_yaw" class="strong" axis="0 0 1" range="-0.8 0.8"/>
            <geom class="limb" size="0.05" fromto="0 0 -0.07 0 0 -0.26" mass="2.2"/>
            <body name="right_shin" pos="0 0 -0.32">
              <joint name="right_knee" axis="0 1 0" range="-0.05 2.4" actuatorfrcrange="-130 130"/>
              <geom class="motor" size="0.05" mass="0.8"/>
              <geom class="limb" size="0.038" fromto="0 0 -0.06 0 0 -0.25" mass="1"/>
              <body name="right_ankle" pos="0 0 -0.32">
                <joint name="right_ankle_pitch" class="ankle" axis="0 1 0" range="-0.9 0.6"/>
                <geom class="motor" size="0.033" mass="0.2"/>
                <body name="right_foot">
                  <joint name="right_ankle_roll" class="ankle" axis="1 0 0" range="-0.35 0.35"/>
                  <geom class="sole" fromto="-0.05 0.025 -0.035 0.12 0.025 -0.035"/>
                  <geom class="sole" fromto="-0.05 -0.025 -0.035 0.12 -0.025 -0.035"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
      <body name="torso" pos="0 0 0.06">
        <joint name="waist_yaw" class="strong" axis="0 0 1" range="-1 1"/>
        <geom type="capsule" size="0.085" fromto="0 0 0.08 0 0 0.2" mass="5.5"/>
        <geom type="capsule" size="0.075" fromto="0 -0.06 0.25 0 0.06 0.25" mass="3"/>
        <geom size="0.08" pos="0.01 0 0.41" mass="1.5" rgba="0.88 0.89 0.92 1"/>
        <body name="left_shoulder" pos="0 0.185 0.28">
          <joint name="left_shoulder_pitch" class="arm" axis="0 1 0" range="-2.5 1.5"/>
          <geom class="motor" mass="0.4"/>
          <body name="left_shoulder_swivel">
            <joint name="left_shoulder_roll" class="arm" axis="1 0 0" range="-0.3 2"/>
            <geom class="motor" mass="0.4"/>
            <body name="left_upper_arm">
              <joint name="left_shoulder_yaw" class="arm" axis="0 0 1" range="-1.5 1.5"/>
              <geom class="limb" size="0.032" fromto="0 0 -0.06 0 0 -0.18" mass="0.8"/>
              <body name="left_forearm" pos="0 0 -0.22">
                <joint name="left_elbow" class="arm" axis="0 1 0" range="-2.3 0"/>
                <geom class="limb" size="0.028" fromto="0 0 0 0 0 -0.2" mass="0.7"/>
              </body>
            </body>
          </body>
        </body>
        <body name="right_shoulder" pos="0 -0.185 0.28">
          <joint name="right_shoulder_pitch" class="arm" axis="0 1 0" range="-2.5 1.5"/>
          <geom class="motor" mass="0.4"/>
          <body name="right_shoulder_swivel">
            <joint name="right_shoulder_roll" class="arm" axis="1 0 0" range="-2 0.3"/>
            <geom class="motor" mass="0.4"/>
            <body name="right_upper_arm">
              <joint name="right_shoulder_yaw" class="arm" axis="0 0 1" range="-1.5 1.5"/>
              <geom class="limb" size="0.032" fromto="0 0 -0.06 0 0 -0.18" mass="0.8"/>
              <body name="right_forearm" pos="0 0 -0.22">
                <joint name="right_elbow" class="arm" axis="0 1 0" range="-2.3 0"/>
                <geom class="limb" size="0.028" fromto="0 0 0 0 0 -0.2" mass="0.7"/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <keyframe>
    <key name="stand" qpos="0 0 0.726 1 0 0 0  -0.3 0 0 0.6 -0.3 0  -0.3 0 0 0.6 -0.3 0  0
                            0.15 0.1 0 -0.7  0.15 -0.1 0 -0.7"/>
  </keyframe>
</mujoco>
