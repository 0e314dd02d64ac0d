<!-- A scene file with a floor and a light, around a robot that uses most of MJCF. -->
<mujoco>
  <compiler meshdir="meshes"/>
  <include file="parts/robot.xml"/>
  <worldbody>
    <light pos="0 0 3"/>
    <geom name="floor" type="plane" size="0 0 1"/>
    <site name="beacon" pos="1 2 3"/>
  </worldbody>
  <keyframe>
    <key name="bent" qpos="0.3 0.2 0.1 0.8 0.6 0 0" ctrl="0.3 0.5"/>
    <key qpos="-0.4 0 0 1 0 0 0"/>
  </keyframe>
</mujoco>
