package kernels_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/kernels"
	"github.com/gpucomm/gpucomm/reduceops"
)

func ExampleSource() {
	fmt.Print(kernels.Source(reduceops.TypeLoc | reduceops.TypeFloat32))
	// Output:
	// #include "kernels.cuh"
	// REDUCTION(loc_float32_MinLoc, element::loc<element::float32>, MinLoc)
	// REDUCTION(loc_float32_MaxLoc, element::loc<element::float32>, MaxLoc)
}
