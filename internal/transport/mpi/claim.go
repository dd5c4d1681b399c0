package mpi

import (
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
)

// EnvClaims lists the launches whose rank a process has taken, as fingerprint:PID with commas between.
// That process's descendants inherit the launcher's variables, but are not the rank.
const EnvClaims = "GPUCOMM_CLAIMS"

// parseClaims returns the claiming PID of each fingerprint.
func parseClaims(env environment) map[string]string {
	claims := map[string]string{}
	for claim := range strings.SplitSeq(env(EnvClaims), ",") {
		if fingerprint, pid, ok := strings.Cut(claim, ":"); ok {
			claims[fingerprint] = pid
		}
	}
	return claims
}

// computeFingerprint identifies one rank of one job of the launcher.
func (spec launcherSpec) computeFingerprint(env environment) string {
	hash := fnv.New64a()
	for _, name := range append([]string{spec.size, spec.rank}, spec.jobVariables...) {
		fmt.Fprintf(hash, "%s=%s\x00", name, env(name))
	}
	return strconv.FormatUint(hash.Sum64(), 36)
}

// listUnclaimed returns the launchers in env that no other process than pid has claimed.
func listUnclaimed(env environment, pid int) (specs []launcherSpec) {
	claims := parseClaims(env)
	for _, spec := range launcherSpecs {
		if owner, claimed := claims[spec.computeFingerprint(env)]; spec.isPresent(env) && (!claimed || owner == strconv.Itoa(pid)) {
			specs = append(specs, spec)
		}
	}
	return specs
}

// formatClaims returns the value of EnvClaims with which pid claims every unclaimed launch in env.
// The fingerprints hold once pmiConnectionVariables are unset. Hydra has no job ID, so only their
// reappearance tells a nested job's rank from the outer rank of the same number.
func formatClaims(env environment, pid int) string {
	claims := parseClaims(env)
	for _, spec := range listUnclaimed(env, pid) {
		claims[spec.computeFingerprint(func(name string) string {
			if slices.Contains(pmiConnectionVariables, name) {
				return ""
			}
			return env(name)
		})] = strconv.Itoa(pid)
	}
	var entries []string
	for _, fingerprint := range slices.Sorted(maps.Keys(claims)) {
		entries = append(entries, fingerprint+":"+claims[fingerprint])
	}
	return strings.Join(entries, ",")
}

// GetClaimedEnviron returns this process's environment for ranks that it starts itself: [Detect] in
// those ignores the launchers around this process.
func GetClaimedEnviron() []string {
	environ := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return name == EnvClaims || slices.Contains(pmiConnectionVariables, name)
	})
	return append(environ, EnvClaims+"="+formatClaims(os.Getenv, os.Getpid()))
}

// Claim calls join, and makes [Detect] in this process's descendants ignore the launchers around it.
func Claim(join func() error) error {
	// setenv can reallocate C's environ, so it precedes the threads that MPI_Init starts.
	if err := os.Setenv(EnvClaims, formatClaims(os.Getenv, os.Getpid())); err != nil {
		return err
	}
	if err := join(); err != nil {
		return err // the connection stays, for another attempt
	}
	var err error
	for _, name := range pmiConnectionVariables {
		err = errors.Join(err, os.Unsetenv(name))
	}
	return err
}

// HasClaims reports whether this process or an ancestor has claimed a launch.
func HasClaims() bool { return os.Getenv(EnvClaims) != "" }
