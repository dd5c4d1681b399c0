package nccl

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const (
	blockingVariable  = "NCCL_COMM_BLOCKING"
	multiRankVariable = "NCCL_MULTI_RANK_GPU_ENABLE"
	// multiRankVersion is the first NCCL that reads multiRankVariable.
	multiRankVersion = 23000
)

// lookupSetting returns a variable as NCCL reads it: from the environment, or else from the first
// configuration file that sets it. source is empty if it is not set.
func lookupSetting(name string) (value, source string) {
	if value, ok := os.LookupEnv(name); ok {
		return value, "the environment"
	}
	userFile := cmp.Or(os.Getenv("NCCL_CONF_FILE"), filepath.Join(os.Getenv("HOME"), ".nccl.conf"))
	for _, path := range []string{userFile, "/etc/nccl.conf"} {
		text, _ := os.ReadFile(path) // NCCL skips an unreadable file too
		for line := range strings.Lines(string(text)) {
			if value, ok := strings.CutPrefix(line, name+"="); ok {
				return strings.TrimRight(value, "\r\n"), path
			}
		}
	}
	return "", ""
}

// lookupInteger is lookupSetting for NCCL's integer variables. An unset or non-numeric one is 0.
func lookupInteger(name string) (value int, source string) {
	text, source := lookupSetting(name)
	_, _ = fmt.Sscan(text, &value)
	return value, source
}

// checkNonBlocking fails if a setting overrides the blocking field of ncclConfig_t.
func checkNonBlocking() error {
	if value, source := lookupInteger(blockingVariable); value == 1 {
		return fmt.Errorf("%s=1 in %s makes NCCL's calls block, so a deadline or a failed rank could not abort them; set it to 0", blockingVariable, source)
	}
	return nil
}

// Location is what NCCL compares to detect ranks that share a GPU. Ranks exchange it as bytes.
type Location struct {
	gpu       gpuID
	version   int32
	multiRank bool // multiRankVariable is set
}

type gpuID struct {
	hostHash [sha256.Size]byte
	uuid     [16]byte
}

// GetLocation returns this rank's location.
func (e *Engine) GetLocation() (Location, error) {
	host, source := lookupSetting("NCCL_HOSTID")
	var err error
	if source == "" {
		host, err = os.Hostname()
	}
	multiRank, _ := lookupInteger(multiRankVariable)
	return Location{gpuID{sha256.Sum256([]byte(host)), e.device.Info().UUID}, e.lib.version, multiRank != 0}, err
}

// CheckSharing fails if two of the ranks share a GPU and NCCL would refuse that. sameProcess is
// true if the ranks are goroutines.
func CheckSharing(ranks []Location, sameProcess bool) error {
	owners, refusal := map[gpuID]int{}, findSharingRefusal(ranks, sameProcess)
	for rank, location := range ranks {
		if owner, shared := owners[location.gpu]; shared && refusal != nil {
			return fmt.Errorf("ranks %d and %d share a GPU, %w", owner, rank, refusal)
		}
		owners[location.gpu] = rank
	}
	return nil
}

// findSharingRefusal considers all ranks, since in NCCL each rank checks every pair.
func findSharingRefusal(ranks []Location, sameProcess bool) error {
	if sameProcess {
		return errors.New("which NCCL does not support within one process")
	}
	for rank, location := range ranks {
		if v := location.version; v < multiRankVersion {
			return fmt.Errorf("which NCCL %d.%d.%d refuses (%s=1 needs 2.30 or later)", v/10000, v/100%100, v%100, multiRankVariable)
		} else if !location.multiRank {
			return fmt.Errorf("which NCCL refuses unless all ranks have %s=1, and rank %d does not", multiRankVariable, rank)
		}
	}
	return nil
}
