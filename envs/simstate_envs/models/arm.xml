<!--
  A 7-joint arm with a rod for pushing. With all joints at zero it points straight up.
  Its links hit the ground and objects, but not each other. Gravity is compensated, so a servo
  holds its target. The body "tip" is the centre of the rod's rounded end.
-->
<mujoco model="arm">
  <compiler angle="radian"/>
  <default>
    <joint armature="0.1" damping="1"/>
    <geom type="capsule" contype="1" conaffinity="0" density="600" rgba="0.88 0.89 0.92 1"/>
    <position kp="600" kv="30" forcerange="-60 60" inheritrange="1"/>
    <default class="twist">
      <joint axis="0 0 1" range="-2.9 2.9"/>
      <geom rgba="0.15 0.45 0.8 1"/>
    </default>
    <default class="bend">
      <joint axis="0 1 0" range="-2.4 2.4"/>
    </default>
  </default>
  <worldbody>
    <body name="base">
      <geom type="cylinder" size="0.08 0.03" pos="0 0 0.03" contype="0" rgba="0.25 0.27 0.3 1"/>
      <body name="turret" pos="0 0 0.06" gravcomp="1">
        <joint name="shoulder_pan" class="twist"/>
        <geom class="twist" fromto="0 0 0.04 0 0 0.18" size="0.055"/>
        <body name="shoulder" pos="0 0 0.2" gravcomp="1">
          <joint name="shoulder_lift" class="bend"/>
          <geom fromto="0 0 0 0 0 0.15" size="0.048"/>
          <body name="upper_arm" pos="0 0 0.18" gravcomp="1">
            <joint name="arm_twist" class="twist"/>
            <geom class="twist" fromto="0 0 0 0 0 0.16" size="0.044"/>
            <body name="elbow" pos="0 0 0.18" gravcomp="1">
              <joint name="elbow_bend" class="bend"/>
              <geom fromto="0 0 0 0 0 0.14" size="0.04"/>
              <body name="forearm" pos="0 0 0.17" gravcomp="1">
                <joint name="forearm_twist" class="twist"/>
                <geom class="twist" fromto="0 0 0 0 0 0.15" size="0.035"/>
                <body name="wrist" pos="0 0 0.17" gravcomp="1">
                  <joint name="wrist_bend" class="bend"/>
                  <geom fromto="0 0 0 0 0 0.06" size="0.032"/>
                  <body name="hand" pos="0 0 0.08" gravcomp="1">
                    <joint name="wrist_twist" class="twist"/>
                    <geom class="twist" type="sphere" size="0.03"/>
                    <body name="tip" pos="0 0 0.12" gravcomp="1">
                      <geom fromto="0 0 -0.11 0 0 0" size="0.012" rgba="0.25 0.27 0.3 1"/>
                    </body>
                  </body>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="shoulder_pan" joint="shoulder_pan"/>
    <position name="shoulder_lift" joint="shoulder_lift"/>
    <position name="arm_twist" joint="arm_twist"/>
    <position name="elbow_bend" joint="elbow_bend"/>
    <position name="forearm_twist" joint="forearm_twist"/>
    <position name="wrist_bend" joint="wrist_bend"/>
    <position name="wrist_twist" joint="wrist_twist"/>
  </actuator>
</mujoco>
