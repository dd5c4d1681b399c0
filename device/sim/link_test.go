package sim_test

import (
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
)

func TestUserBinaryLinksNoTestSupport(t *testing.T) {
	shell, binary := blackbox.Checkout(t), filepath.Join(t.TempDir(), "user")
	shell.Run(t, "go", "build", "-o", binary, "./device/sim/testdata/user")
	symbols := shell.Run(t, "go", "tool", "nm", binary)
	require.Regexp(t, `device/sim\.FromEnv`, symbols, "GPUCOMM_DEVICE=sim needs the simulation itself")
	testSupport := regexp.MustCompile(`(?m) testing[./].*|gpucomm/internal/testing/.*|device/sim\..*(Control|[iI]nject).*`)
	assert.Empty(t, testSupport.FindAllString(symbols, -1))
}
