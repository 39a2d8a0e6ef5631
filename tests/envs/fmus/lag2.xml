<fmiModelDescription fmiVersion="2.0" modelName="Lag" guid="sound">
  <CoSimulation modelIdentifier="lag" canHandleVariableCommunicationStepSize="true"/>
  <TypeDefinitions>
    <SimpleType name="Time"><Real min="0.01" max="100"/></SimpleType>
    <SimpleType name="Mode">
      <Enumeration><Item name="single" value="1"/><Item name="triple" value="3"/></Enumeration>
    </SimpleType>
  </TypeDefinitions>
  <DefaultExperiment stepSize="0.25"/>
  <ModelVariables>
    <ScalarVariable name="x" valueReference="3" causality="output" initial="exact"><Real start="0"/></ScalarVariable>
    <ScalarVariable name="der(x)" valueReference="5"><Real derivative="1"/></ScalarVariable>
    <ScalarVariable name="lag.tau" valueReference="0" causality="parameter" variability="fixed"><Real declaredType="Time" start="2"/></ScalarVariable>
    <ScalarVariable name="gain" valueReference="1" causality="parameter" variability="tunable"><Real start="1"/></ScalarVariable>
    <ScalarVariable name="u" valueReference="2" causality="input"><Real start="0" min="-5"/></ScalarVariable>
    <ScalarVariable name="k[1]" valueReference="4" causality="parameter" variability="fixed"><Real start="1"/></ScalarVariable>
    <ScalarVariable name="rate" valueReference="6" causality="calculatedParameter" variability="fixed" initial="approx"><Real start="1"/></ScalarVariable>
    <ScalarVariable name="mode" valueReference="8" causality="parameter" variability="fixed"><Enumeration declaredType="Mode" start="1"/></ScalarVariable>
    <ScalarVariable name="on" valueReference="9" causality="parameter" variability="fixed"><Boolean start="true"/></ScalarVariable>
    <ScalarVariable name="fault" valueReference="10" causality="parameter" variability="fixed"><Integer start="0"/></ScalarVariable>
    <ScalarVariable name="load" valueReference="11" causality="input"><Real start="0"/></ScalarVariable>
    <ScalarVariable name="calls" valueReference="12" variability="discrete"><Integer/></ScalarVariable>
    <ScalarVariable name="gear" valueReference="13" causality="input" variability="discrete"><Integer start="0"/></ScalarVariable>
    <ScalarVariable name="boost" valueReference="14" causality="input" variability="discrete"><Boolean start="false"/></ScalarVariable>
    <ScalarVariable name="uses" valueReference="15" variability="discrete"><Integer/></ScalarVariable>
  </ModelVariables>
  <ModelStructure>
    <Outputs><Unknown index="1"/></Outputs>
    <Derivatives><Unknown index="2"/></Derivatives>
  </ModelStructure>
</fmiModelDescription>
