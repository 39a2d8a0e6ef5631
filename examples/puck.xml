<mujoco model="puck">
  <option timestep="0.02"/>
  <worldbody>
    <body name="puck">
      <joint name="x" type="slide" axis="1 0 0" damping="4"/>
      <joint name="y" type="slide" axis="0 1 0" damping="4"/>
      <geom type="sphere" size="0.1" mass="1"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="x" gear="5" ctrlrange="-1 1"/>
    <motor joint="y" gear="5" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
