package ranktest_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

func ExampleIsChild() {
	if !ranktest.IsChild() {
		fmt.Println("set-up that only the parent needs")
	}
	// Output: set-up that only the parent needs
}
