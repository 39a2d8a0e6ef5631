<!-- The links are added in reaching.py. -->
<mujoco model="arm">
  <option timestep="0.01" integrator="implicitfast" gravity="0 0 0">
    <flag contact="disable"/>
  </option>
  <default>
    <joint type="hinge" axis="0 0 1" damping="2" armature="0.1"/>
    <geom type="capsule" size="0.03" density="100"/>
    <motor gear="6" ctrllimited="true" ctrlrange="-1 1"/>
  </default>
  <worldbody/>
</mujoco>
