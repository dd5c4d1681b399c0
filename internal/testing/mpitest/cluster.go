package mpitest

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

// Cluster is a set of nodes, each a network namespace with its own host name, on one bridge. The
// bridge and the launcher are in a further namespace, so the machine's own network is untouched.
// No namespace has a name: each lasts as long as a process that waits on a pipe from the test.
// The nodes share the file system and the process table.
type Cluster struct {
	t     testing.TB
	head  int   // the process that holds the bridge's namespace
	nodes []int // and those that hold the nodes'
	agent string
}

const nodeInterface = "eth0"

// NewCluster makes n nodes that last until the test ends. It needs root or user namespaces, and ends
// the test through [testenv.Missing] without. It is skipped like [Find], by the name [Clusters].
func NewCluster(t testing.TB, n int) *Cluster {
	t.Helper()
	choose(t, Clusters)
	need(t, "unshare", "nsenter", "ip", "hostname")
	c := &Cluster{t: t}
	unshare := []string{"unshare", "--net", "--uts"}
	if os.Geteuid() != 0 {
		c.head = c.hold(append(unshare, "--map-root-user"))
	} else {
		c.head = c.hold(unshare)
	}
	c.shell(c.head, "ip link add "+nodeInterface+" type bridge && "+setUp(fmt.Sprint("head-", c.head), "10.77.0.254"))

	// The launchers call this in place of ssh.
	agent := "#!/bin/sh\nwhile [ \"${1#-}\" != \"$1\" ]; do shift; done\nhost=$1; shift\ncase $host in\n"
	for node := range n {
		pid := c.hold(append(enter(c.head), unshare...))
		c.nodes = append(c.nodes, pid)
		c.shell(c.head, fmt.Sprintf("ip link add port%[1]d type veth peer name %[2]s netns %[3]d && ip link set port%[1]d master %[2]s up", node, nodeInterface, pid))
		c.shell(pid, setUp(c.Host(node), nodeAddress(node)))
		agent += fmt.Sprintf("%s|%s) exec nsenter --target %d --net --uts sh -c \"$*\" ;;\n", nodeAddress(node), c.Host(node), pid)
	}
	c.agent = c.file("agent", agent+"esac\necho \"no node $host\" >&2\nexit 255\n")
	return c
}

func nodeAddress(node int) string { return fmt.Sprint("10.77.0.", node+1) }

func setUp(host, address string) string {
	return fmt.Sprintf("hostname %s && ip link set lo up && ip address add %s/24 dev %[3]s && ip link set %[3]s addrgenmode none && ip link set %[3]s up", host, address, nodeInterface)
}

// enter is the start of a command that runs in pid's namespaces.
func enter(pid int) []string {
	argv := []string{"nsenter", "--target", strconv.Itoa(pid), "--net", "--uts"}
	if os.Geteuid() != 0 {
		argv = append(argv, "--user", "--preserve-credentials")
	}
	return argv
}

// hold starts a process that keeps the namespaces which prefix makes.
func (c *Cluster) hold(prefix []string) int {
	c.t.Helper()
	cmd := exec.Command(prefix[0], slices.Concat(prefix[1:], []string{"sh", "-c", "echo; exec cat"})...)
	var complaint bytes.Buffer
	cmd.Stderr = &complaint
	input, err1 := cmd.StdinPipe()
	ready, err2 := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil || err1 != nil || err2 != nil {
		c.t.Fatal(err, err1, err2)
	}
	if _, err := ready.Read(make([]byte, 1)); err != nil {
		_ = cmd.Wait()
		testenv.Missing(c.t, fmt.Sprintf("the right to make network namespaces (%s)", bytes.TrimSpace(complaint.Bytes())))
	}
	c.t.Cleanup(func() {
		killNeighbours(cmd.Process.Pid)
		_ = input.Close()
		_ = cmd.Wait()
	})
	return cmd.Process.Pid
}

// killNeighbours ends what a job left in holder's namespace, such as ranks behind a cut link.
func killNeighbours(holder int) {
	namespace, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", holder))
	if own, _ := os.Readlink("/proc/self/ns/net"); err != nil || namespace == own {
		return
	}
	links, _ := filepath.Glob("/proc/[0-9]*/ns/net")
	for _, link := range links {
		var pid int
		if _, err := fmt.Sscanf(link, "/proc/%d/", &pid); err != nil || pid == holder {
			continue
		}
		if other, _ := os.Readlink(link); other == namespace {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
}

func (c *Cluster) shell(pid int, script string) {
	c.t.Helper()
	run(c.t, append(enter(pid), "sh", "-c", script)...)
}

func (c *Cluster) file(name, text string) string {
	c.t.Helper()
	path := filepath.Join(c.t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o700); err != nil {
		c.t.Fatal(err)
	}
	return path
}

// Host returns a node's host name, which no other cluster has.
func (c *Cluster) Host(node int) string { return fmt.Sprintf("node%d-%d", node, c.head) }

// Command is [MPI.Command] with rank r on node placement[r]. Nodes talk over TCP.
// Open MPI may print a harmless warning about setpgid, when the agent starts faster than ssh would.
func (c *Cluster) Command(ctx context.Context, m MPI, placement []int, program string, args ...string) *exec.Cmd {
	c.t.Helper()
	argv := append(enter(c.head), m.Launcher, "-n", strconv.Itoa(len(placement)))
	env := append(m.Env(c.t), "UCX_TLS=self,tcp", "UCX_NET_DEVICES="+nodeInterface)
	if m.IsOpenMPI() {
		var hosts string
		for _, node := range placement {
			hosts += nodeAddress(node) + "\n"
		}
		argv = append(argv, "--hostfile", c.file("hosts", hosts))
		env = append(env, "OMPI_MCA_btl=self,tcp,"+m.sharedMemoryBTL(), "OMPI_MCA_btl_tcp_if_include="+nodeInterface,
			"OMPI_MCA_mpi_yield_when_idle=1") // no node knows that the others share its cores
		if m.Name == OpenMPI4 {
			env = append(env, "OMPI_MCA_rmaps=seq", "OMPI_MCA_plm_rsh_agent="+c.agent, "OMPI_MCA_plm_rsh_no_tree_spawn=1",
				"OMPI_MCA_oob_tcp_if_include="+nodeInterface, "OMPI_MCA_rtc=^hwloc")
		} else {
			argv = append(argv, "--map-by", "seq:oversubscribe", "--bind-to", "none")
			env = append(env, "PRTE_MCA_plm_ssh_agent="+c.agent, "PRTE_MCA_plm_ssh_no_tree_spawn=1", "PRTE_MCA_prte_if_include="+nodeInterface)
		}
	} else {
		argv = append(argv, hydraPlacement(m, placement)...)
		argv = append(argv, "-iface", nodeInterface, "-launcher", "rsh", "-launcher-exec", c.agent)
	}
	return command(ctx, slices.Concat(argv, []string{program}, args), env)
}

func hydraPlacement(m MPI, placement []int) []string {
	var hosts []string
	rankMap := "(vector" // of blocks: first host, hosts, ranks on each
	for _, node := range placement {
		if m.Name == MPICH4 || !slices.Contains(hosts, nodeAddress(node)) {
			hosts = append(hosts, nodeAddress(node))
		}
		rankMap += fmt.Sprintf(",(%d,1,1)", slices.Index(hosts, nodeAddress(node)))
	}
	if m.Name == MPICH4 { // it has no rank map, and takes a host for each rank
		return []string{"-hosts", strings.Join(hosts, ",")}
	}
	return []string{"-hosts", strings.Join(hosts, ","), "-rankmap", rankMap + ")"}
}

// Traffic returns the bytes that a node's interface has received and sent, the launcher's included.
func (c *Cluster) Traffic(node int) (received, sent int64) {
	c.t.Helper()
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/dev", c.nodes[node]))
	_, row, _ := strings.Cut(string(table), nodeInterface+":")
	const sentColumn = 8
	columns := strings.Fields(row)
	if len(columns) > sentColumn {
		_, err = fmt.Sscan(columns[0]+" "+columns[sentColumn], &received, &sent)
	}
	if err != nil || len(columns) <= sentColumn {
		c.t.Fatalf("no counters for node %d in %q: %v", node, table, err)
	}
	return received, sent
}

// Cut silently drops all traffic to and from a node, the launcher's too. Its interface stays up.
func (c *Cluster) Cut(node int) {
	c.t.Helper()
	c.shell(c.head, fmt.Sprintf("ip link set port%d nomaster", node))
}
