apiVersion: v2
name: launch-server
description: An inference server for Llama and Qwen models with a fast, verified cold start
type: application
version: 0.1.0
kubeVersion: ">=1.30.0-0" # the oldest whose schemas it is tested against
