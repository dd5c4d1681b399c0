package shm

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/transport"
)

func startServer(t testing.TB, size int) *BootstrapServer {
	server, err := NewBootstrapServer(size)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	return server
}

func makeTimeoutContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func countDescriptors(t testing.TB) int {
	open, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(open)
}

func newFile(t testing.TB, size int) int {
	file, err := heap.NewFile("test")
	require.NoError(t, err)
	require.NoError(t, unix.Ftruncate(file, int64(size)))
	return file
}

func dial(t testing.TB, server *BootstrapServer) *net.UnixConn {
	conn, err := net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: server.Address()})
	require.NoError(t, err)
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func waitForClient(t *testing.T, server *BootstrapServer) {
	require.Eventually(t, func() bool { return strings.Contains(server.Report(), "waiting in Join") }, time.Minute, time.Millisecond)
}

func TestTheServerMayCloseOnceOneRankHasJoined(t *testing.T) {
	const size = 6
	before := 0
	for iteration := range 20 {
		server := startServer(t, size)
		var ranks sync.WaitGroup
		for rank := range size {
			ranks.Go(func() {
				node, err := Join(makeTimeoutContext(t), server.Address(), rank, size)
				if rank == 0 {
					assert.NoError(t, server.Close())
				}
				if assert.NoError(t, err) {
					assert.NoError(t, node.Close())
				}
			})
		}
		if ranks.Wait(); iteration == 0 {
			before = countDescriptors(t)
		}
	}
	require.Equal(t, before, countDescriptors(t))
}

func TestMaxRanksReceiveAllDescriptors(t *testing.T) {
	for _, size := range []int{0, MaxRanks + 1} {
		_, err := NewBootstrapServer(size)
		require.ErrorContains(t, err, "a node has 1 to 512 ranks")
	}
	var limit unix.Rlimit
	if require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)); testing.Short() || limit.Cur < 8*MaxRanks {
		t.Skip("needs thousands of descriptors")
	}
	server, file := startServer(t, MaxRanks), newFile(t, 0)
	defer unix.Close(file)
	var conns []*net.UnixConn
	for rank := range MaxRanks {
		conns = append(conns, dial(t, server))
		require.NoError(t, sendMessage(conns[rank], joinRequest{Mark: transport.GetProtocolID(), Rank: rank, Size: MaxRanks}, file))
	}
	for _, conn := range conns {
		files, _, err := receiveFiles(conn, 1+MaxRanks)
		closeAll(files)
		require.NoError(t, err)
	}
}

func TestAFailedJoinReportsItsCause(t *testing.T) {
	for expected, event := range map[string]func(*BootstrapServer, context.CancelFunc){
		"rank 2 exited before all ranks had joined": func(server *BootstrapServer, _ context.CancelFunc) { server.Exited(2); server.Exited(1) },
		"context canceled":                          func(_ *BootstrapServer, cancel context.CancelFunc) { cancel() },
		"server":                                    func(server *BootstrapServer, _ context.CancelFunc) { assert.NoError(t, server.Close()) },
	} {
		server, failure := startServer(t, 3), make(chan error)
		ctx, cancel := context.WithCancel(makeTimeoutContext(t))
		go func() {
			_, err := Join(ctx, server.Address(), 0, 3)
			failure <- err
		}()
		waitForClient(t, server)
		require.Equal(t, "rank  state\n0     waiting in Join\n1     has not called Join\n2     has not called Join\n", server.Report())
		_, err := Join(ctx, server.Address(), 0, 3)
		require.ErrorContains(t, err, "rank 0 is joining twice")
		event(server, cancel)
		require.ErrorContains(t, <-failure, expected)
		cancel()
	}
}

func TestAHeapThatCouldShrinkIsRefused(t *testing.T) {
	plain, err := os.Create(t.TempDir() + "/plain")
	require.NoError(t, err)
	defer plain.Close()
	conn := dial(t, startServer(t, 1))
	require.NoError(t, sendMessage(conn, joinRequest{Mark: transport.GetProtocolID(), Size: 1}, int(plain.Fd())))
	_, _, err = receiveFiles(conn, 2)
	require.ErrorContains(t, err, "not one of sealed shared memory")
}

// rawSend passes any text, with n descriptors of one file.
func rawSend(t *testing.T, conn *net.UnixConn, text []byte, n, fileBytes int) {
	file := newFile(t, fileBytes)
	defer unix.Close(file)
	var rights []byte
	if n > 0 {
		rights = unix.UnixRights([]int{file, file, file}[:n]...)
	}
	_, _, _ = conn.WriteMsgUnix(text, rights, nil) // the other end may have hung up
	_ = conn.CloseWrite()
}

// FuzzJoinRequest requires that the server accepts only a valid rank, and leaks no descriptor.
func FuzzJoinRequest(f *testing.F) {
	good, _ := json.Marshal(joinRequest{Mark: transport.GetProtocolID(), Size: 1})
	for _, text := range []string{string(good), "", "{}", "[", `{"Rank":-1,"Size":1}`, `{"Rank":1,"Size":1}`, `{"Size":1,"Mark":"x"}`, strings.Repeat(" ", 2000)} {
		for files := range uint8(3) {
			f.Add([]byte(text), files)
		}
	}
	require.NoError(f, startServer(f, 1).Close()) // Go opens its poller's descriptors on first use
	f.Fuzz(func(t *testing.T, text []byte, files uint8) {
		before, server := countDescriptors(t), startServer(t, 1)
		conn := dial(t, server)
		rawSend(t, conn, text, int(files%4), 0)
		got, _, err := receiveFiles(conn, 2)
		if closeAll(got); err == nil {
			var request joinRequest
			require.NoError(t, json.Unmarshal(text[:min(len(text), 1024)], &request))
			require.Equal(t, joinRequest{transport.GetProtocolID(), 0, 1, request.Cores}, request)
		}
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, conn.Close())
		require.NoError(t, server.Close())
		require.Equal(t, before, countDescriptors(t))
	})
}

// FuzzJoinResponse requires that a rank joins only with a whole set of files, and keeps none otherwise.
func FuzzJoinResponse(f *testing.F) {
	for _, text := range []string{"{}", "", `{"Cores":-1}`, `{"Lost":true}`, `{"Error":"no"}`, `{"Mismatch":true}`, "nul"} {
		for files := range uint8(4) {
			f.Add([]byte(text), files, uint32(files/2)<<22)
		}
	}
	f.Add([]byte("{}"), uint8(2), uint32(100))
	listener, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: "@gpucomm-test-" + rand.Text()})
	require.NoError(f, err)
	defer listener.Close()
	_, err = heap.File()
	require.NoError(f, err)
	f.Fuzz(func(t *testing.T, text []byte, files uint8, fileBytes uint32) {
		before := countDescriptors(t)
		var server sync.WaitGroup
		server.Go(func() {
			if conn, err := listener.AcceptUnix(); assert.NoError(t, err) {
				defer conn.Close()
				got, _ := receiveMessage(conn, new(joinRequest))
				closeAll(got)
				rawSend(t, conn, text, int(files%4), int(fileBytes))
			}
		})
		if node, err := Join(makeTimeoutContext(t), listener.Addr().String(), 0, 1); err == nil {
			require.EqualValues(t, 2, files%4)
			require.GreaterOrEqual(t, int(fileBytes), node.GetWorldOffset())
			require.NoError(t, node.Close())
		}
		server.Wait()
		require.Equal(t, before, countDescriptors(t))
	})
}
