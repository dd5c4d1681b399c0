package core

import (
	"errors"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// FuzzCause requires that whatever a peer gives as a cause is text, and keeps its sentinels when it is passed on.
func FuzzCause(f *testing.F) {
	for _, seed := range []string{"", "\x00", "peer lost\x00rank 1", "\xff\x00\x00\xc3", string(make([]byte, 2000))} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		cause := decodeCause(encoded)
		require.True(t, utf8.ValidString(cause.Error()))
		again := encodeCause(errors.Join(ErrMismatch, cause))
		require.LessOrEqual(t, len(again), shm.MaxCause)
		require.ErrorIs(t, decodeCause(again), ErrMismatch)
	})
}
