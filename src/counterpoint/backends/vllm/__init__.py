"""Our client of vLLM. What runs inside vLLM's processes is in `counterpoint.scale.vllm`."""
