<!-- Stored files hold this model, so it never changes. -->
<robot name="mended">
  <link name="base"/>
  <link name="block">
    <inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1"/></inertial>
    <collision><geometry><mesh filename="package://arm/link.obj"/></geometry></collision>
  </link>
  <joint name="slide" type="prismatic">
    <parent link="base"/><child link="block"/><limit lower="0.1" upper="0.5" effort="10"/>
  </joint>
</robot>
