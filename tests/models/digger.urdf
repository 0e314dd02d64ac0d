<?xml version="1.0"?>
<!-- One of most things that a URDF can hold. The tests write its meshes. -->
<robot name="digger" xmlns:xacro="http://www.ros.org/wiki/xacro">
  <link name="world"/>
  <link name="base">
    <inertial>
      <mass value="5"/>
      <inertia ixx="0.1" iyy="0.1" izz="0.1" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <visual>
      <geometry><mesh filename="package://digger/meshes/block.dae"/></geometry>
      <material name="yellow"><color rgba="1 0.8 0 1"/></material>
    </visual>
    <collision>
      <geometry><mesh filename="package://digger/meshes/block.stl"/></geometry>
    </collision>
  </link>
  <link name="cab">
    <inertial>
      <origin xyz="0.01 0.02 0.03" rpy="0.1 0.2 0.3"/>
      <mass value="2"/>
      <inertia ixx="0.02" iyy="0.03" izz="0.04" ixy="0.001" ixz="0.002" iyz="0.003"/>
    </inertial>
    <visual>
      <geometry><mesh filename="../meshes/block.obj" scale="2 1 1"/></geometry>
    </visual>
    <collision>
      <geometry><box size="0.1 0.1 0.1"/></geometry>
    </collision>
  </link>
  <link name="boom">
    <inertial>
      <origin xyz="0.2 0 0"/>
      <mass value="1"/>
      <inertia ixx="0.001" iyy="0.02" izz="0.02" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <link name="left_jaw">
    <inertial>
      <mass value="0.1"/>
      <inertia ixx="1e-4" iyy="1e-4" izz="1e-4" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <link name="right_jaw">
    <inertial>
      <mass value="0.1"/>
      <inertia ixx="1e-4" iyy="1e-4" izz="1e-4" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <link name="tool"/>

  <joint name="anchor" type="fixed">
    <parent link="world"/><child link="base"/><origin xyz="0 0 1"/>
  </joint>
  <joint name="slew" type="continuous">
    <parent link="base"/><child link="cab"/><origin xyz="0 0 0.05"/><axis xyz="0 0 1"/>
    <limit effort="8" velocity="2"/>
  </joint>
  <joint name="raise" type="revolute">
    <parent link="cab"/><child link="boom"/><origin xyz="0.1 0 0" rpy="0.3 0 0.2"/>
    <axis xyz="0 -1 0"/><limit lower="0.2" upper="1.2" effort="30" velocity="2"/>
    <dynamics damping="0.5"/>
  </joint>
  <joint name="left" type="prismatic">
    <parent link="boom"/><child link="left_jaw"/><origin xyz="0.4 0 0"/><axis xyz="0 1 0"/>
    <limit lower="0" upper="0.05" effort="20" velocity="1"/>
  </joint>
  <joint name="right" type="prismatic">
    <parent link="boom"/><child link="right_jaw"/><origin xyz="0.4 0 0"/><axis xyz="0 1 0"/>
    <limit lower="-0.2" upper="0.2" effort="20" velocity="1"/>
    <mimic joint="left" multiplier="-2" offset="-0.01"/>
  </joint>
  <joint name="tool" type="fixed">
    <parent link="boom"/><child link="tool"/><origin xyz="0.5 0 0"/>
  </joint>
  <gazebo reference="tool"><sensor:camera name="eye" file="$(find nothing)"/></gazebo>
</robot>
