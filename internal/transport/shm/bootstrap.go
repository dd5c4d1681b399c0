package shm

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/transport"
)

// The variables through which a launcher tells a rank of its bootstrap server.
const (
	EnvJob  = "GPUCOMM_JOB"
	EnvRank = "GPUCOMM_RANK"
	EnvSize = "GPUCOMM_SIZE"
)

// BootstrapServer connects the ranks of a node. It listens on an abstract socket with a random name,
// which leaves no file and is unique to the job, and accepts only its own user. Once all ranks have
// connected it sends them a new control segment and each other's heaps, and they may join again.
type BootstrapServer struct {
	listener           *net.UnixListener
	served             sync.WaitGroup
	hitDescriptorLimit atomic.Bool

	mu        sync.Mutex
	conns     map[*net.UnixConn]bool // nil once closed
	clients   []*bootstrapClient     // by rank: those who are waiting
	exited    []bool
	rejection joinResponse // why nobody can join any more
	segment   *segment
}

type bootstrapClient struct {
	conn  *net.UnixConn
	heap  int
	cores unix.CPUSet
}

// NewBootstrapServer starts a server for size ranks.
func NewBootstrapServer(size int) (*BootstrapServer, error) {
	if err := checkNodeSize(size); err != nil {
		return nil, err
	}
	listener, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: "@gpucomm-" + rand.Text()})
	if err != nil {
		return nil, err
	}
	b := &BootstrapServer{listener: listener, conns: map[*net.UnixConn]bool{}, clients: make([]*bootstrapClient, size), exited: make([]bool, size)}
	b.served.Go(b.acceptClients)
	return b, nil
}

// Address returns what ranks pass to Join.
func (b *BootstrapServer) Address() string { return b.listener.Addr().String() }

// Env returns the variables that make a process the given rank.
func (b *BootstrapServer) Env(rank int) []string {
	return []string{EnvJob + "=" + b.Address(), EnvRank + "=" + strconv.Itoa(rank), EnvSize + "=" + strconv.Itoa(len(b.clients))}
}

// HasHitDescriptorLimit reports whether the server has refused a rank because of RLIMIT_NOFILE.
func (b *BootstrapServer) HasHitDescriptorLimit() bool { return b.hitDescriptorLimit.Load() }

// recordError notes whether err is EMFILE, and returns its text for the ranks.
func (b *BootstrapServer) recordError(err error) string {
	if errors.Is(err, unix.EMFILE) {
		b.hitDescriptorLimit.Store(true)
	}
	return addDescriptorHint(err).Error()
}

func (b *BootstrapServer) acceptClients() {
	for {
		conn, err := b.listener.AcceptUnix()
		b.mu.Lock()
		switch {
		case err != nil:
			b.rejectAll(joinResponse{Error: "the node's bootstrap server stopped: " + b.recordError(err)})
			b.listener.Close()
		case b.conns == nil || checkSameUser(conn) != nil:
			conn.Close()
		default:
			b.conns[conn] = true
			b.served.Go(func() { b.serveClient(conn) })
		}
		b.mu.Unlock()
		if err != nil {
			return
		}
	}
}

func (b *BootstrapServer) serveClient(conn *net.UnixConn) {
	var request joinRequest
	switch files, err := receiveMessage(conn, &request); {
	case err != nil:
		_ = sendMessage(conn, joinResponse{Error: "at the node's bootstrap server: " + b.recordError(err)})
	case len(files) != 1:
		closeAll(files)
	default:
		client := &bootstrapClient{conn, files[0], request.Cores}
		b.addClient(client, &request)
		_, _ = conn.Read(make([]byte, 1)) // until the rank has its response, cancels or dies
		b.removeClient(client)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.conns, conn)
	conn.Close()
}

func (b *BootstrapServer) addClient(client *bootstrapClient, request *joinRequest) {
	b.mu.Lock()
	defer b.mu.Unlock()
	rank := request.Rank
	switch {
	case rank < 0 || rank >= len(b.clients) || request.Size != len(b.clients):
		client.reject(joinResponse{Error: fmt.Sprintf("rank %d of %d does not belong to a node of %d", rank, request.Size, len(b.clients))})
		return
	case b.clients[rank] != nil:
		client.reject(joinResponse{Error: fmt.Sprintf("rank %d is joining twice", rank)})
		return
	case request.Mark != transport.GetProtocolID() && b.rejection.Error == "":
		b.rejection = joinResponse{Error: fmt.Sprintf("rank %d has %.100s, but the job has %s", rank, request.Mark, transport.GetProtocolID()), Mismatch: true}
	}
	b.clients[rank] = client
	b.respondIfReady()
}

// removeClient tells a client that is still waiting which ranks are missing.
func (b *BootstrapServer) removeClient(client *bootstrapClient) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if rank := slices.Index(b.clients, client); rank >= 0 {
		var absent []int
		for other, client := range b.clients {
			if client == nil {
				absent = append(absent, other)
			}
		}
		client.reject(joinResponse{Error: transport.NameRanks(absent, len(absent)) + " had not joined"})
		b.clients[rank] = nil
	}
}

func (client *bootstrapClient) reject(w joinResponse) {
	_ = sendMessage(client.conn, w) // it may be dead
	unix.Close(client.heap)
}

func (b *BootstrapServer) rejectAll(w joinResponse) {
	for rank, client := range b.clients {
		if client != nil {
			client.reject(w)
			b.clients[rank] = nil
		}
	}
}

// respondIfReady responds once all clients have connected, or one never will.
func (b *BootstrapServer) respondIfReady() {
	switch {
	case b.rejection.Error != "":
		b.rejectAll(b.rejection)
	case !slices.Contains(b.clients, nil):
		if err := b.distributeFiles(); err != nil {
			b.rejectAll(joinResponse{Error: b.recordError(err)})
		}
	}
}

func (b *BootstrapServer) distributeFiles() error {
	s, err := createSegment(len(b.clients))
	if err != nil {
		return err
	}
	b.dropSegment()
	b.segment = s
	// All liveness locks exist before anyone can look for one.
	var lockFiles []int
	files := make([]int, 1)
	var cores unix.CPUSet
	defer func() { closeAll(lockFiles) }()
	for rank, client := range b.clients {
		lockFile, err := s.acquireLivenessLock(rank)
		if err != nil {
			return err
		}
		lockFiles, files = append(lockFiles, lockFile), append(files, client.heap)
		for i := range cores {
			cores[i] |= client.cores[i]
		}
	}
	for rank, client := range b.clients {
		files[0] = lockFiles[rank]
		for some := range slices.Chunk(files, maxFiles) {
			if err := sendMessage(client.conn, joinResponse{Cores: cores.Count()}, some...); err != nil {
				// Dead or not, it releases its liveness lock, which shows the others that it has gone.
				_ = sendMessage(client.conn, joinResponse{Error: "passing on the node's descriptors (see ulimit -n): " + err.Error()})
				break
			}
		}
	}
	for rank, client := range b.clients {
		unix.Close(client.heap)
		b.clients[rank] = nil
	}
	return nil
}

func (b *BootstrapServer) dropSegment() {
	if b.segment != nil {
		_ = b.segment.close() // of a mapping and a descriptor that are known to be good
		b.segment = nil
	}
}

// Exited tells the server that a rank's process has ended, so that nobody waits for it to join.
func (b *BootstrapServer) Exited(rank int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.exited[rank] = true; b.rejection.Error == "" {
		b.rejection = joinResponse{Error: fmt.Sprintf("rank %d exited before all ranks had joined", rank), Lost: true}
	}
	b.respondIfReady()
}

// Report returns a table of what each rank is doing, whom it waits for and what it last called.
func (b *BootstrapServer) Report() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.segment != nil {
		return b.segment.formatReport()
	}
	table := "rank  state\n"
	for rank, client := range b.clients {
		state := "has not called Join"
		if b.exited[rank] {
			state = "exited"
		} else if client != nil {
			state = "waiting in Join"
		}
		table += fmt.Sprintf("%-5d %s\n", rank, state)
	}
	return table
}

// Close stops the server. Ranks that have joined go on without it.
func (b *BootstrapServer) Close() error {
	err := b.listener.Close()
	b.mu.Lock()
	for conn := range b.conns {
		conn.Close()
	}
	b.conns = nil
	b.mu.Unlock()
	b.served.Wait()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.dropSegment()
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}
