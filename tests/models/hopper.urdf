<!-- A body on one leg, whose foot lies 0.55 m below the root. -->
<robot name="hopper">
  <link name="body">
    <inertial><mass value="2"/><inertia ixx="0.02" iyy="0.02" izz="0.02"/></inertial>
    <collision><geometry><sphere radius="0.1"/></geometry></collision>
  </link>
  <link name="foot">
    <inertial><mass value="1"/><inertia ixx="0.01" iyy="0.01" izz="0.01"/></inertial>
    <collision><geometry><box size="0.4 0.4 0.1"/></geometry></collision>
  </link>
  <joint name="leg" type="prismatic">
    <parent link="body"/><child link="foot"/><origin xyz="0 0 -0.5"/><axis xyz="0 0 1"/>
    <limit lower="-0.2" upper="0.2" effort="100" velocity="5"/>
  </joint>
</robot>
