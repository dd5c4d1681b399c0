repo:
  namespace: gpucomm
  api: v2.0
