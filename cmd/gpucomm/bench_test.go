package main

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/bench"
)

func benchBriefly(t *testing.T, env []string, args ...string) outcome {
	t.Helper()
	return gpucomm(t, env, append([]string{"bench", "--time", "1us"}, args...)...)
}

func TestBenchPrintsATableAndNoProgress(t *testing.T) {
	r := benchBriefly(t, nil, "-n", "2", "-s", "1200,16KiB", "-m", "host").succeeds(t)
	require.Empty(t, r.stderr)
	require.Regexp(t, `^# AllReduce, host, 2 ranks\n# route: host over shm.*\n#.* reused .* fresh .*\n#.*busbw.*\n#.*\n +1200( +[0-9.]+){8}  ok\n +16384( +[0-9.]+){8}  ok\n$`, r.stdout)
}

func TestBenchJSONFeedsCellsAndPeers(t *testing.T) {
	dir := t.TempDir()
	saved, picture, profile := filepath.Join(dir, "a, b.json"), filepath.Join(dir, "a.svg"), filepath.Join(dir, "cpu")
	first := benchBriefly(t, nil, "-n", "3", "--json", "-o", "PingPong,Gather", "-s", "8,4k", "-m", "device", "--verb", "enqueue").succeeds(t)
	require.Contains(t, first.stderr, "simulation")
	require.NoError(t, os.WriteFile(saved, []byte(strings.ReplaceAll(strings.ReplaceAll(first.stdout, `"gpucomm"`, `"a peer"`), `"simulated":true,`, "")), 0o600))
	second := benchBriefly(t, nil, "-n", "3", "--goroutines", "--json", "--cells", saved, "--peers", saved, "--plot", picture, "--cpuprofile", profile).succeeds(t)

	var before, after []bench.Result
	first.decode(t, &before)
	second.decode(t, &after)
	require.Len(t, before, 8)
	require.Len(t, after, 8)
	for i, r := range after {
		require.Equal(t, before[i].Key(), r.Key())
		require.True(t, r.Ranks == 3 && r.Simulated && r.Microseconds > 0, "%+v", r)
	}
	svg, err := os.ReadFile(picture)
	require.NoError(t, err)
	require.Contains(t, string(svg), ">a peer<")
	require.Contains(t, string(svg), ">gpucomm, simulated GPU<")
	require.FileExists(t, profile)
}

// The file was written by the encoder of commit ab89fcd, and has every field that it knew.
func TestBenchOpensReleasedJSON(t *testing.T) {
	const path = "testdata/bench-ab89fcd.json"
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	stored, err := bench.Load(path)
	require.NoError(t, err)
	var encoded strings.Builder
	encoder := bench.Encoder{To: &encoded}
	for _, r := range stored {
		require.NoError(t, encoder.Add(r))
	}
	require.NoError(t, encoder.Close())
	require.JSONEq(t, string(text), encoded.String())

	peers, picture := filepath.Join(t.TempDir(), "peers.json"), filepath.Join(t.TempDir(), "a.svg")
	require.NoError(t, os.WriteFile(peers, bytes.ReplaceAll(text, []byte(`"gpucomm"`), []byte(`"released"`)), 0o600))
	var timed []bench.Result
	benchBriefly(t, nil, "-n", "2", "--json", "--cells", path, "--peers", path, "--peers", peers, "--plot", picture).succeeds(t).decode(t, &timed)
	require.Len(t, timed, len(stored))
	for i, r := range timed {
		require.Equal(t, stored[i].Key(), r.Key())
		require.Equal(t, stored[i].IsFloor(), r.Route.Transport == "", r)
	}
	svg, err := os.ReadFile(picture)
	require.NoError(t, err)
	require.Contains(t, string(svg), ">released<")
}

func TestBenchJoinsALaunchersJobAndNeverFallsBack(t *testing.T) {
	launched := []string{"run", "-n", "2", self(t), "bench", "--time", "1us", "-s", "8"}
	require.Equal(t, 1, strings.Count(gpucomm(t, nil, append(launched, "-m", "slice")...).succeeds(t).stdout, "2 ranks"))
	r := gpucomm(t, nil, append(launched, "-m", "device")...)
	require.Equal(t, 1, r.status)
	require.Contains(t, r.stderr, "GPUCOMM_DEVICE=sim")
}

func TestBenchRefusesMistakesBeforeItStarts(t *testing.T) {
	for line, want := range map[string]string{
		"-n 2 -o Nap":                    `--ops has "Nap"`,
		"-n 2 --time 0":                  "--time must be more than zero",
		"--goroutines":                   "--goroutines needs -n",
		"-n 2 --plot a.doc":              ".png, .svg or .pdf",
		"-n 2 --plot absent/a.png":       "absent",
		"-n 2 --plot a.png -o Barrier":   "series that have sizes",
		"-n 2 --peers a.json":            "--peers needs --plot",
		"-n 2 --plot a.png --peers none": "open none",
		"-n 2 --cells bench.go":          "bench.go: invalid character",
	} {
		r := benchBriefly(t, nil, strings.Fields(line)...)
		require.Equal(t, statusUsage, r.status, line)
		require.Equal(t, 1, strings.Count(r.stderr, want), "%s: %s", line, r.stderr)
		require.Empty(t, r.stdout)
	}
}
