<mujoco>
  <default>
    <joint axis="0 1 0" damping="0.2" armature="0.01"/>
    <motor ctrlrange="-1 1" gear="2"/>
    <default class="bone">
      <geom type="capsule" size="0.02" fromto="0 0 0 0.2 0 0"/>
    </default>
  </default>
  <asset>
    <mesh file="wedge.obj" scale="0.1 0.1 0.1"/>
  </asset>
  <worldbody>
    <body name="post" pos="0 0 1">
      <geom type="mesh" mesh="wedge" contype="0" conaffinity="0"/>
      <body name="upper" childclass="bone">
        <joint name="shoulder" range="-90 90"/>
        <geom/>
        <body pos="0.2 0 0">
          <joint name="elbow"/>
          <geom/>
          <body name="hand" pos="0.2 0 0">
            <joint name="wrist"/>
            <geom/>
            <body name="finger" pos="0.2 0 0">
              <joint type="ball"/>
              <geom/>
              <site name="imu" pos="0.1 0.02 0" euler="10 20 30" size="0.2"/>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <tendon>
    <fixed name="cord" stiffness="1" armature="0.02">
      <joint joint="shoulder" coef="1"/>
      <joint joint="elbow" coef="-0.5"/>
    </fixed>
  </tendon>
  <equality>
    <joint joint1="wrist" joint2="elbow" polycoef="0 0.5 0 0 0"/>
  </equality>
  <actuator>
    <position name="lift" joint="shoulder" kp="30" kv="2" gear="1"/>
    <motor name="pull" tendon="cord"/>
  </actuator>
  <sensor>
    <gyro name="gyro" site="imu"/>
    <framequat name="attitude" objtype="site" objname="imu"/>
    <tendonvel name="cord" tendon="cord"/>
    <actuatorvel name="pull" actuator="pull"/>
    <subtreecom name="centre" body="upper"/>
    <jointlimitpos name="stop" joint="shoulder"/>
    <accelerometer name="accelerometer" site="imu"/>
    <torque name="torque" site="imu"/>
  </sensor>
</mujoco>
