apiVersion: v2
name: trackyard
description: An inference cluster for mixture-of-experts models
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
