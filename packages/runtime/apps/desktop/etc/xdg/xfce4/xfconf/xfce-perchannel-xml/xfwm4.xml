<?xml version="1.0" encoding="UTF-8"?>
<!-- There is no GPU to composite with, and a stray scroll must not move an agent to an empty workspace. -->
<channel name="xfwm4" version="1.0">
  <property name="general" type="empty">
    <property name="use_compositing" type="bool" value="false"/>
    <property name="workspace_count" type="int" value="1"/>
  </property>
</channel>
