//go:build nocuda

package nvml

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestQueryNamesTheBuild(t *testing.T) {
	_, err := Query()
	require.ErrorContains(t, err, "without the tag nocuda")
}
