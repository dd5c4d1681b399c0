package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/gpucomm/gpucomm/internal/launch"
)

func init() { commands = append(commands, newRun) }

func newRun() *cobra.Command {
	var job jobFlags
	cmd := &cobra.Command{
		Use:   "run -n N PROGRAM [ARGS]",
		Short: "Start the ranks of a job on this machine",
		Long: `Run starts N copies of a program, which meet in comm.Join. The program may be a
wrapper, such as go run or a script; GPUCOMM_RANK and GPUCOMM_SIZE tell it which
rank it is. Each rank gets its share of the cores and sees every GPU. Rank 0 gets
the standard input, and all output is passed on in whole lines.

When a rank fails, the others get the grace period to report it and are then ended.
The exit status is the first failure's: 128 plus the number of a signal, 124 after
--timeout, 126 or 127 if the program cannot be started or found.

After SIGTERM, SIGHUP or Ctrl-C the ranks get the grace period too. A second Ctrl-C,
at least a second later, kills them at once.
Ctrl-\ (SIGQUIT) prints what each rank is doing, and lets the job go on.`,
		Example: `  gpucomm run -n 4 ./solver --steps 100
  gpucomm run -n 2 --prefix --timeout 10m go run .`,
		DisableFlagsInUseLine: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case len(args) == 0:
				return usagef("name the program to run")
			case job.Ranks == 0:
				return usagef("give the number of ranks before the program, as in: gpucomm run -n 2 %s", args[0])
			}
			job.Command, job.Grace = args, max(job.Grace, time.Millisecond) // since zero means the default
			return job.launch(cmd)
		},
	}
	job.addFlags(cmd, "the number of ranks")
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.BoolVar(&job.Prefix, "prefix", false, "start each line of output with its rank")
	job.Grace = launch.DefaultGrace
	flags.Var((*duration)(&job.Grace), "grace", "how long ranks may go on after a failure or an interrupt")
	return cmd
}
