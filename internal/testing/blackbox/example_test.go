package blackbox_test

import (
	"context"
	"fmt"

	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
)

func ExampleShell_With() {
	sh := blackbox.Shell{}.With("GPUCOMM_DEVICE=sim").In("/")
	cmd := sh.Command(context.Background(), "gpucomm", "check")
	fmt.Println(cmd.Dir, cmd.Env[len(cmd.Env)-1])
	// Output: / GPUCOMM_DEVICE=sim
}
