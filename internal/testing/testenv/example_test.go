package testenv_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

func ExampleIsLong() {
	rounds := 100
	if testenv.IsLong() {
		rounds = 1_000_000
	}
	fmt.Println(rounds >= 100)
	// Output: true
}
