package config

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/gpucomm/gpucomm/internal/transport/mpi"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

const (
	envPrefix = "GPUCOMM_"
	// envTraceOwner is PID:path of the process that writes the trace.
	envTraceOwner = "GPUCOMM_TRACE_OWNER"
)

// simVariables are the settings that package sim reads.
var simVariables = []string{"GPUCOMM_SIM_GPUS", "GPUCOMM_SIM_SEED", "GPUCOMM_SIM_DELAY", "GPUCOMM_SIM_ONE_QUEUE"}

// nonSettingVariables are set by gpucomm itself, or by environment modules for any package.
var nonSettingVariables = []string{
	shm.EnvJob, shm.EnvRank, shm.EnvSize, mpi.EnvClaims, envTraceOwner, "GPUCOMM_COPY",
	"GPUCOMM_ROOT", "GPUCOMM_DIR", "GPUCOMM_HOME", "GPUCOMM_PREFIX", "GPUCOMM_VERSION",
}

// lookupSetting returns the environment's value of a setting. A trace that an ancestor writes does not
// count, since joining would replace that file.
func lookupSetting(name string) string {
	value := strings.TrimSpace(os.Getenv(name))
	if pid, path, _ := strings.Cut(os.Getenv(envTraceOwner), ":"); name == EnvTrace && value == path && pid != strconv.Itoa(os.Getpid()) {
		return ""
	}
	return value
}

// ClaimTrace records for lookupSetting that this process writes the trace at path, unless path is "".
func ClaimTrace(path string) error {
	if path == "" {
		return nil
	}
	return os.Setenv(envTraceOwner, fmt.Sprintf("%d:%s", os.Getpid(), path))
}

// checkVariableNames returns an error for each unknown variable that has envPrefix, or that is within one
// edit of a setting's name apart from case and separators.
func checkVariableNames(settings []Setting) (errs []error) {
	known := slices.Clone(simVariables)
	for _, s := range settings {
		known = append(known, s.Name)
	}
	for _, variable := range os.Environ() {
		name, value, _ := strings.Cut(variable, "=")
		// One edit leaves GPU or COMM intact, so unrelated variables cost no edit distance.
		if normalized := normalizeName(name); !strings.HasPrefix(normalized, "GPU") && !strings.Contains(normalized, "COMM") {
			continue
		}
		if strings.TrimSpace(value) == "" || strings.HasPrefix(name, envPrefix+"TEST_") || slices.Contains(known, name) || slices.Contains(nonSettingVariables, name) {
			continue
		}
		nearest := slices.MinFunc(known, func(a, b string) int { return scoreName(name, a) - scoreName(name, b) })
		if strings.HasPrefix(name, envPrefix) || computeEditDistance(normalizeName(name), normalizeName(nearest)) <= 1 {
			errs = append(errs, fmt.Errorf("%s is set, but is not a gpucomm variable: the nearest is %s", name, nearest))
		}
	}
	return errs
}

var separatorRemover = strings.NewReplacer("_", "", "-", "")

func normalizeName(name string) string { return separatorRemover.Replace(strings.ToUpper(name)) }

// scoreName is lower for a nearer candidate. The difference in length counts half, so that an
// abbreviation is nearer to its full name than to an unrelated name of its own length.
func scoreName(name, candidate string) int {
	name, candidate = normalizeName(name), normalizeName(candidate)
	return 2*computeEditDistance(name, candidate) - max(len(name)-len(candidate), len(candidate)-len(name))
}

// computeEditDistance returns the Levenshtein distance between a and b, in bytes.
func computeEditDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
