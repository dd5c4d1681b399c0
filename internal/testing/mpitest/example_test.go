package mpitest_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
)

func Example() {
	// In a test: mpitest.Find(t, name).Command(t, ctx, 2, program).CombinedOutput()
	for _, name := range mpitest.Names() {
		fmt.Println(name, mpitest.MPI{Name: name}.IsOpenMPI())
	}
	// Output:
	// openmpi4 true
	// mpich4 false
	// openmpi5 true
	// mpich5 false
}
