<fmiModelDescription fmiVersion="3.0" modelName="Ball" instantiationToken="ball">
  <ModelExchange modelIdentifier="ball"/>
  <ModelVariables>
    <Float64 name="height" valueReference="0" causality="output" initial="exact" start="1"/>
    <Float64 name="speed" valueReference="1" initial="exact" start="0"/>
    <Float64 name="der(height)" valueReference="2" derivative="0"/>
    <Float64 name="der(speed)" valueReference="3" derivative="1"/>
    <Float64 name="gravity" valueReference="4" causality="parameter" variability="fixed" start="10"/>
    <Float64 name="u" valueReference="5" causality="input" start="0"/>
    <Float64 name="kick" valueReference="6" causality="parameter" variability="fixed" start="0"/>
  </ModelVariables>
  <ModelStructure>
    <Output valueReference="0"/>
    <ContinuousStateDerivative valueReference="2"/>
    <ContinuousStateDerivative valueReference="3"/>
    <EventIndicator valueReference="0"/>
  </ModelStructure>
</fmiModelDescription>
