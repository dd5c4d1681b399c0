package nccl_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/transport/nccl"
	"github.com/gpucomm/gpucomm/reduceops"
)

func ExampleComputes() {
	for _, op := range reduceops.Operators() {
		var types []string
		for _, t := range reduceops.Types() {
			if nccl.Computes(t, op, false) {
				types = append(types, t.String())
			}
		}
		if types != nil {
			fmt.Println(op, types)
		}
	}
	// Output:
	// Sum [int8 int32 int64 uint8 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128]
	// Prod [int8 int32 int64 uint8 uint32 uint64 float32 float64]
	// Min [int8 int32 int64 uint8 uint32 uint64]
	// Max [int8 int32 int64 uint8 uint32 uint64]
}

func ExampleLaunchLock() {
	var gate nccl.LaunchLock
	fmt.Println(gate.Try(5))
	fmt.Println(gate.Try(3)) // waits
	fmt.Println(gate.Try(7)) // gives way
	gate.Leave(5)
	fmt.Println(gate.Try(3))
	// Output:
	// true false
	// false false
	// false true
	// true false
}
