<!-- One of each joint, tendon path, actuator, equality and sensor that keeps the guarantee. -->
<mujoco model="everything">
  <option timestep="0.003" integrator="implicitfast" density="20" viscosity="0.05" wind="1 0 0">
    <flag energy="enable" invdiscrete="enable"/>
  </option>
  <default>
    <geom type="capsule" size="0.025"/>
    <joint damping="0.3" armature="0.02"/>
    <general ctrllimited="true" ctrlrange="-1 1"/>
  </default>
  <asset>
    <mesh name="taxels" builtin="plate" params="3 3" scale="0.03 0.03 0.03"/>
  </asset>
  <worldbody>
    <geom name="floor" type="plane" size="2 2 0.1"/>
    <site name="anchor" pos="0 0 0.5"/>
    <site name="bearing" pos="-0.1 0 0.2" zaxis="1 0 0"/>
    <site name="yard" type="box" size="0.3 0.3 0.3"/>
    <camera name="eye" pos="0 -1 0.3" zaxis="0 -1 0" resolution="64 64"/>
    <body name="upper" pos="0 0 0.2">
      <joint name="lift" type="slide" axis="0 0 1" range="-0.1 0.02" damping="5" stiffness="20"/>
      <joint name="shoulder" axis="0 1 0" range="-30 40" frictionloss="0.02" stiffness="1" springyield="0.1"/>
      <geom fromto="0 0 0 0.15 0 0"/>
      <site name="upper" pos="0.05 0 0.05"/>
      <body name="fore" pos="0.15 0 0" gravcomp="0.5">
        <joint name="elbow" axis="0 1 0" range="-20 20"/>
        <geom fromto="0 0 0 0.15 0 0" fluidshape="ellipsoid"/>
        <geom name="knuckle" type="cylinder" size="0.035 0.02" zaxis="0 1 0" contype="0" conaffinity="0"/>
        <geom name="bead" type="sphere" size="0.03" pos="0.07 0 0.03" contype="0" conaffinity="0"/>
        <geom name="idler" type="cylinder" size="0.02 0.02" pos="0.08 0 0.03" zaxis="0 1 0" contype="0" conaffinity="0"/>
        <site name="over" pos="0 0 0.08"/>
        <site name="fore" pos="0.02 0 0.04"/>
        <site name="far" pos="0.13 0 0.04"/>
        <body name="palm" pos="0.15 0 0">
          <joint name="wrist" type="ball" range="0 25"/>
          <geom name="palm" fromto="0 0 0 0.06 0 0" margin="0.01" gap="0.01" condim="4"/>
          <geom type="sphere" pos="0.03 0.03 0" margin="0.01" gap="0.01"/>
          <site name="tip" pos="0.06 0 0" size="0.15" zaxis="0 0 -1"/>
        </body>
      </body>
      <body name="flap" pos="0 0.06 0">
        <joint name="flap" axis="1 0 0"/>
        <geom fromto="0 0 0 0 0.1 0"/>
      </body>
      <body name="fin" pos="0 -0.06 0">
        <joint name="fin" axis="1 0 0"/>
        <geom fromto="0 0 0 0 -0.1 0"/>
      </body>
    </body>
    <body name="winch" pos="-0.3 0 0.4">
      <joint name="winch" axis="0 1 0" range="-90 90"/>
      <geom name="drum" type="cylinder" size="0.03 0.02" zaxis="0 1 0" contype="0" conaffinity="0"/>
      <site name="knot" pos="0 0 0.03"/>
    </body>
    <body name="raft" pos="0.28 0 0.03">
      <freejoint/>
      <geom name="raft" fromto="-0.05 -0.04 0 0.05 -0.04 0" adhesion="0.3" gap="0.005"/>
      <geom fromto="-0.05 0.04 0 0.05 0.04 0" adhesion="0.2" condim="6"/>
      <geom type="sphere" pos="0.08 0 0" condim="1" priority="1" surfacevel="0.1 0 0 0 0 0"/>
      <geom name="skin" type="mesh" mesh="taxels" contype="0" conaffinity="0" mass="0"/>
      <site name="raft" size="0.2"/>
    </body>
    <body name="buoy" pos="0.28 0.15 0.03">
      <freejoint/>
      <geom type="sphere"/>
    </body>
    <body name="float" pos="0.28 0.22 0.03">
      <freejoint/>
      <geom type="sphere"/>
    </body>
  </worldbody>
  <contact>
    <pair geom1="floor" geom2="palm" condim="3" adhesion="0.1"/>
    <exclude body1="flap" body2="fin"/>
  </contact>
  <tendon>
    <fixed name="link" range="-0.2 0.3" stiffness="1" damping="0.05" armature="0.01" frictionloss="0.01" actuatorfrcrange="-0.8 0.8">
      <joint joint="shoulder" coef="0.7"/>
      <joint joint="elbow" coef="-0.4"/>
      <joint joint="lift" coef="0.3"/>
    </fixed>
    <fixed name="pair" stiffness="0.5" damping="0.02" armature="0.02">
      <joint joint="shoulder" coef="0.2"/>
      <joint joint="elbow" coef="0.5"/>
      <joint joint="lift" coef="0.9"/>
    </fixed>
    <spatial name="stay" stiffness="10" damping="0.5" armature="0.05" range="0 0.8">
      <site site="anchor"/><site site="upper"/><site site="fore"/><site site="tip"/>
    </spatial>
    <spatial name="cord" stiffness="5" damping="0.2">
      <site site="upper"/><geom geom="knuckle" sidesite="over"/><site site="fore"/>
      <geom geom="bead"/><site site="far"/>
      <pulley divisor="2"/><site site="anchor"/><site site="far"/>
    </spatial>
    <spatial name="chain" stiffness="3">
      <site site="upper"/><geom geom="knuckle" sidesite="over"/><geom geom="idler" sidesite="over"/><site site="far"/>
    </spatial>
    <spatial name="rope" stiffness="5">
      <site site="knot"/><geom geom="drum" turns="1"/><site site="upper"/>
    </spatial>
  </tendon>
  <equality>
    <joint joint1="flap" joint2="fin" polycoef="0 -1 0 0 0"/>
    <tendon tendon1="pair" tendon2="link" polycoef="0 0.3 0 0 0" solref="0.1 1"/>
    <connect body1="buoy" body2="raft" anchor="0 -0.05 0"/>
    <weld body1="float" body2="buoy"/>
  </equality>
  <actuator>
    <motor name="motor" joint="shoulder" gear="0.5"/>
    <position joint="shoulder" kp="1" kv="0.1" timeconst="0.02"/>
    <general jointinparent="wrist" gear="0 0.1 0" dyntype="filter" dynprm="0.05"/>
    <intvelocity joint="elbow" kp="1" actrange="-0.3 0.3"/>
    <damper joint="elbow" kv="0.2" ctrlrange="0 1"/>
    <dcmotor joint="winch" motorconst="0.3" resistance="2" inductance="0.02"/>
    <pid joint="flap" kp="1" kv="0.05" ki="0.5"/>
    <motor tendon="link" delay="0.009" nsample="5"/>
    <velocity tendon="link" kv="0.1"/>
    <position tendon="link" kp="0.5"/>
    <muscle tendon="stay" force="2" lengthrange="0.3 0.9" ctrlrange="0 1"/>
    <motor site="tip" gear="0 1 1 0 0 0"/>
    <position site="far" refsite="anchor" gear="0 0 1 0 0 0" kp="1"/>
    <motor cranksite="upper" slidersite="bearing" cranklength="0.4"/>
    <adhesion body="palm" gain="2" ctrlrange="0 1"/>
    <adhesion body="raft" gain="1" ctrlrange="0 1"/>
    <general joint="fin" dyntype="user" gaintype="user" biastype="user"/>
  </actuator>
  <sensor>
    <touch site="raft"/>
    <touch site="tip" delay="0.006" nsample="4"/>
    <accelerometer site="tip"/>
    <velocimeter site="tip"/>
    <gyro site="tip"/>
    <force site="raft"/>
    <force site="fore" nsample="3"/>
    <torque site="upper"/>
    <magnetometer site="tip"/>
    <rangefinder site="tip"/>
    <camprojection site="tip" camera="eye"/>
    <jointpos joint="elbow"/>
    <jointvel joint="elbow"/>
    <tendonpos tendon="cord"/>
    <tendonvel tendon="cord"/>
    <actuatorpos actuator="motor"/>
    <actuatorvel actuator="motor"/>
    <actuatorfrc actuator="motor"/>
    <jointactuatorfrc joint="shoulder"/>
    <tendonactuatorfrc tendon="link"/>
    <ballquat joint="wrist"/>
    <ballangvel joint="wrist"/>
    <jointlimitpos joint="lift"/>
    <jointlimitvel joint="lift"/>
    <jointlimitfrc joint="lift"/>
    <tendonlimitpos tendon="link"/>
    <tendonlimitvel tendon="link"/>
    <tendonlimitfrc tendon="link"/>
    <framepos objtype="site" objname="tip"/>
    <framequat objtype="site" objname="tip"/>
    <framexaxis objtype="site" objname="tip"/>
    <frameyaxis objtype="site" objname="tip"/>
    <framezaxis objtype="site" objname="tip"/>
    <framelinvel objtype="site" objname="tip"/>
    <frameangvel objtype="site" objname="tip"/>
    <framelinacc objtype="site" objname="tip"/>
    <frameangacc objtype="site" objname="tip"/>
    <subtreecom body="upper"/>
    <subtreelinvel body="upper"/>
    <subtreeangmom body="upper"/>
    <insidesite site="yard" objtype="body" objname="raft"/>
    <distance geom1="palm" body2="buoy" cutoff="1"/>
    <normal geom1="palm" body2="buoy" cutoff="1"/>
    <fromto geom1="floor" geom2="raft" cutoff="1"/>
    <contact body1="raft" data="force pos" reduce="netforce"/>
    <contact geom1="floor" data="found force dist" num="3"/>
    <contact geom1="floor" data="dist pos" num="2" reduce="mindist"/>
    <e_potential/>
    <e_kinetic/>
    <clock/>
    <tactile geom="skin" mesh="taxels"/>
    <user dim="1"/>
  </sensor>
</mujoco>
