apiVersion: v2
name: launch-server
description: An inference server for Llama and Qwen models with a fast, verified cold start
type: application
version: 0.2.0
kubeVersion: ">=1.30.0-0" # the oldest version whose schemas the tests use
