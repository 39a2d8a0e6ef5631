<fmiModelDescription fmiVersion="3.0" modelName="Lag" instantiationToken="sound">
  <CoSimulation modelIdentifier="lag" canHandleVariableCommunicationStepSize="true"/>
  <TypeDefinitions>
    <Float64Type name="Time" min="0.01" max="100"/>
    <EnumerationType name="Mode"><Item name="single" value="1"/><Item name="triple" value="3"/></EnumerationType>
  </TypeDefinitions>
  <DefaultExperiment stepSize="0.25"/>
  <ModelVariables>
    <Float64 name="x" valueReference="3" causality="output" initial="exact" start="0"><Dimension valueReference="7"/></Float64>
    <Float64 name="der(x)" valueReference="5" derivative="3"><Dimension valueReference="7"/></Float64>
    <Float64 name="lag.tau" valueReference="0" causality="parameter" declaredType="Time" start="2"><Alias name="T"/></Float64>
    <Float32 name="gain" valueReference="1" causality="parameter" variability="tunable" start="1"/>
    <Float64 name="u" valueReference="2" causality="input" start="0" min="-5"><Dimension valueReference="7"/></Float64>
    <Float64 name="k" valueReference="4" causality="parameter" start="1"><Dimension valueReference="7"/></Float64>
    <Float64 name="rate" valueReference="6" causality="calculatedParameter"/>
    <UInt64 name="n" valueReference="7" causality="structuralParameter" start="1" min="1" max="4"/>
    <Enumeration name="mode" valueReference="8" causality="parameter" declaredType="Mode" start="1"/>
    <Boolean name="on" valueReference="9" causality="parameter" start="true"/>
    <Int32 name="fault" valueReference="10" causality="parameter" start="0"/>
    <Float64 name="load" valueReference="11" causality="input" start="0"/>
    <Int32 name="calls" valueReference="12"/>
    <Int32 name="gear" valueReference="13" causality="input" start="0"/>
    <Boolean name="boost" valueReference="14" causality="input" start="false"/>
    <Int32 name="uses" valueReference="15"/>
  </ModelVariables>
  <ModelStructure>
    <Output valueReference="3"/>
    <ContinuousStateDerivative valueReference="5"/>
  </ModelStructure>
</fmiModelDescription>
