// Gpucomm starts, describes, checks and times jobs that use package comm.
//
//	gpucomm run -n N PROGRAM [ARGS]   start N ranks on this machine
//	gpucomm info                      GPUs, settings and routes
//	gpucomm check [-n N]              every operation on every route, with checked results
//	gpucomm bench [-n N]              latency and bandwidth
package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/gpucomm/gpucomm/internal/launch"
)

// commands has a constructor for each subcommand, which its file adds.
var commands []func() *cobra.Command

// statusUsage is the exit status after a bad command line.
const statusUsage = 2

func main() { os.Exit(execute(newRoot())) }

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:           "gpucomm",
		Short:         "Start, describe, check and time GPU-aware communication in Go",
		Version:       thisBuild().describe(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	for _, command := range commands {
		root.AddCommand(command())
	}
	return root
}

// execute runs the command line, reports its failure and returns the exit status.
func execute(root *cobra.Command) int {
	parsed := false
	root.PersistentPreRun = func(*cobra.Command, []string) { parsed = true }
	cmd, err := root.ExecuteC()
	if err == nil {
		return 0
	}
	stderr := launch.BlockingWriter{Writer: root.ErrOrStderr()}
	if _, ok := errors.AsType[usageError](err); ok || !parsed {
		fmt.Fprintf(stderr, "%s: %v\nSee '%[1]s --help'.\n", cmd.CommandPath(), err)
		return statusUsage
	}
	fmt.Fprintf(stderr, "%s: %v\n", cmd.CommandPath(), err)
	if failure, ok := errors.AsType[*launch.Failure](err); ok {
		return failure.Status
	}
	return 1
}

// usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// noArguments is for the commands that take only flags.
func noArguments(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	if _, err := strconv.Atoi(args[0]); err == nil && cmd.Flags().Lookup("ranks") != nil {
		return fmt.Errorf("give the number of ranks as -n %s", args[0])
	}
	return fmt.Errorf("it takes no arguments, but got %q", args[0])
}
