<mujoco model="wheeled">
  <option timestep="0.01" integrator="implicitfast"/>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <!-- It cannot pitch or roll, and so needs no caster. -->
    <body name="chassis" pos="0 0 0.05">
      <joint type="slide" axis="1 0 0"/>
      <joint type="slide" axis="0 1 0"/>
      <joint type="slide" axis="0 0 1"/>
      <joint type="hinge" axis="0 0 1"/>
      <geom type="cylinder" size="0.08 0.02" mass="1" contype="0" conaffinity="0"/>
      <body pos="0 0.1 0">
        <joint name="left" axis="0 1 0" damping="0.01" armature="0.001"/>
        <geom type="sphere" size="0.05" mass="0.1"/>
      </body>
      <body pos="0 -0.1 0">
        <joint name="right" axis="0 1 0" damping="0.01" armature="0.001"/>
        <geom type="sphere" size="0.05" mass="0.1"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="left" gear="0.2" ctrlrange="-1 1"/>
    <motor joint="right" gear="0.2" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
