apiVersion: v2
name: varve
description: MicroVM sandboxes for AI agents, behind E2B's API and agent-sandbox's resources
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
