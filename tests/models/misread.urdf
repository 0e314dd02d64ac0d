<!-- What version 0.1.0 read wrongly. Stored files hold this model, so it never changes. -->
<robot name="misread" version="1.1">
  <link name="base"/>
  <link name="arm">
    <collision><origin xyz="0.2 0 0"/><geometry><box size="0.3 0.05 0.05"/></geometry></collision>
    <collision><geometry><box size="0.1 0.1 0"/></geometry></collision>
  </link>
  <link name="tool"/>
  <link name="twin"><inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1"/></inertial></link>
  <link name="a"><inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1"/></inertial></link>
  <link name="b"><inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1"/></inertial></link>
  <link name="c"><inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1"/></inertial></link>
  <link name="d"><inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1"/></inertial></link>
  <joint name="swing" type="continuous">
    <parent link="base"/><child link="arm"/><axis xyz="0 0 1"/>
  </joint>
  <joint name="mount" type="fixed">
    <parent link="arm"/><child link="tool"/><origin xyz="0.5 0 0" quat_xyzw="0 0 0.6 0.8"/>
  </joint>
  <joint name="gear" type="continuous">
    <parent link="base"/><child link="twin"/><mimic joint="swing" multiplier="2"/>
  </joint>
  <joint name="stop" type="revolute">
    <parent link="base"/><child link="a"/><limit lower="0.3" upper="0.3" effort="10"/>
  </joint>
  <joint name="pin" type="prismatic">
    <parent link="base"/><child link="b"/><limit lower="0.1" upper="0.1" effort="10"/>
  </joint>
  <joint name="bare" type="revolute">
    <parent link="base"/><child link="c"/><limit effort="10"/>
  </joint>
  <joint name="follower" type="revolute">
    <parent link="base"/><child link="d"/><limit lower="-1" upper="1" effort="10"/>
    <mimic joint="mount" offset="0.2"/>
  </joint>
</robot>
