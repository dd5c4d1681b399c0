package cudatest_test

import (
	"os"
	"os/exec"
	"testing"

	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
)

// A test runs a program on four stand-in GPUs.
func ExampleDir() {
	_ = func(t *testing.T) {
		cmd := exec.Command("gpucomm", "check", "-n", "4")
		cmd.Env = append(os.Environ(), "LD_LIBRARY_PATH="+cudatest.Dir(t), "GPUCOMM_TEST_GPUS=4")
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
	}
}
