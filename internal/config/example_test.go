package config_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/config"
)

func ExampleResolve() {
	s, err := config.Resolve(config.Options{Values: map[string]string{config.EnvGPUAware: "No-Reduce-Ops"}})
	fmt.Println(s.List[0], err)
	// Output: {GPUCOMM_GPU_AWARE no_reduce_ops option} <nil>
}
