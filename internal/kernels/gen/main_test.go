package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/kernels"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

func eachModule(t *testing.T, test func(t *testing.T, element reduceops.Type, ptx string)) {
	for _, element := range kernels.Types() {
		t.Run(element.String(), func(t *testing.T) {
			t.Parallel()
			ptx, err := kernels.PTX(element)
			require.NoError(t, err)
			test(t, element, ptx)
		})
	}
}

func TestCommittedPTXIsCurrent(t *testing.T) {
	if testing.Short() {
		t.Skip("-short compiles nothing")
	}
	if _, err := exec.LookPath(compiler); err != nil {
		testenv.Missing(t, compiler)
	}
	eachModule(t, func(t *testing.T, element reduceops.Type, ptx string) {
		fresh, err := compile("..", element)
		require.NoError(t, err)
		require.True(t, string(fresh) == ptx, "run go generate ./device/cuda/...")
	})
}

func TestPTXAssemblesWithoutLocalMemory(t *testing.T) {
	if testing.Short() {
		t.Skip("-short compiles nothing")
	}
	ptxas := testenv.Tool(t, "cuda", "bin", "ptxas")
	eachModule(t, func(t *testing.T, element reduceops.Type, _ string) {
		output, err := exec.Command(ptxas, "-arch=sm_90", "-Werror", "--warn-on-local-memory-usage", "--warn-on-spills",
			"-o", os.DevNull, filepath.Join("..", kernels.Path(element))).CombinedOutput()
		require.NoError(t, err, "%s", output)
	})
}

// The assembler may fuse an addition or a multiplication that names no rounding mode.
var inexact = regexp.MustCompile(`\b(fma|mad)\.\S*f\d+|\.ftz|\.approx|\.full|\b(add|sub|mul)\.f\d+|\b(add|sub|mul|div)\.\S*f16`)

func TestPTXKeepsTheArithmeticRulesAndUsesVectors(t *testing.T) {
	eachModule(t, func(t *testing.T, _ reduceops.Type, ptx string) {
		require.Empty(t, inexact.FindString(ptx))
		for _, kernel := range regexp.MustCompile(`(?s)\.entry (combine_\w+|permute_16).*?\n}`).FindAllStringSubmatch(ptx, -1) {
			for _, access := range []string{"ld", "st"} {
				require.True(t, regexp.MustCompile(access+`\.global\.(v4\..32|v2\..64)`).MatchString(kernel[0]), kernel[1])
			}
		}
	})
}
