<!--
  A parallel gripper that points along z. One servo drives both fingers, and each opens by up to
  4 cm. The site "grasp" lies between the pads. As on the arm, gravity is compensated, and the parts
  do not hit each other.
-->
<mujoco model="gripper">
  <default>
    <joint type="slide" range="0 0.04" armature="0.2" damping="2"/>
    <geom type="box" contype="1" conaffinity="0" density="800" rgba="0.25 0.27 0.3 1"/>
  </default>
  <worldbody>
    <body name="palm" pos="0 0 0.04" gravcomp="1">
      <geom size="0.022 0.06 0.014" rgba="0.88 0.89 0.92 1"/>
      <site name="grasp" pos="0 0 0.065"/>
      <body name="left_finger" pos="0 0 0.047" gravcomp="1">
        <joint name="left_finger" axis="0 1 0"/>
        <geom size="0.011 0.007 0.033" pos="0 0.007 0"/>
      </body>
      <body name="right_finger" pos="0 0 0.047" gravcomp="1">
        <joint name="right_finger" axis="0 -1 0"/>
        <geom size="0.011 0.007 0.033" pos="0 -0.007 0"/>
      </body>
    </body>
  </worldbody>
  <equality>
    <joint joint1="right_finger" joint2="left_finger" solref="0.01 1" solimp="0.95 0.99"/>
  </equality>
  <actuator>
    <position name="servo" joint="left_finger" kp="1200" kv="60" inheritrange="1"/>
  </actuator>
</mujoco>
