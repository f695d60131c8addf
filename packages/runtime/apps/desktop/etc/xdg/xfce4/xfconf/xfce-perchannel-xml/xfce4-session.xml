<?xml version="1.0" encoding="UTF-8"?>
<!-- The SDK's create returns once xfdesktop exists, so nothing else is left to start after it. -->
<channel name="xfce4-session" version="1.0">
  <property name="general" type="empty">
    <property name="FailsafeSessionName" type="string" value="Failsafe"/>
  </property>
  <property name="sessions" type="empty">
    <property name="Failsafe" type="empty">
      <property name="IsFailsafe" type="bool" value="true"/>
      <property name="Count" type="int" value="4"/>
      <property name="Client0_Command" type="array"><value type="string" value="xfwm4"/></property>
      <property name="Client0_Priority" type="int" value="15"/>
      <property name="Client1_Command" type="array"><value type="string" value="xfdesktop"/></property>
      <property name="Client1_Priority" type="int" value="20"/>
      <property name="Client2_Command" type="array"><value type="string" value="xfce4-panel"/></property>
      <property name="Client2_Priority" type="int" value="20"/>
      <property name="Client3_Command" type="array"><value type="string" value="xfsettingsd"/></property>
      <property name="Client3_Priority" type="int" value="20"/>
    </property>
  </property>
</channel>
