package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/inspect"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// TestMain can't call this, since there are agents only on Linux.
func init() { agent.Main() }

// A linked is two processes with a connection between them.
type linked struct {
	client, server *agent.Process
	dialed         agent.Conn
}

// link has a new client dial a new server, which listens with the command. The options are the client's.
func link(t *testing.T, listen agent.Command[agent.Endpoint, agent.Listening], e agent.Endpoint, want sdp.Transport, options ...agent.Option) linked {
	t.Helper()
	k := linked{client: agent.Start(t, options...), server: agent.Start(t)}
	e.Network = "tcp"
	e.Address = listen.Call(t, k.server, e).Address
	k.dialed = agent.Dial.Call(t, k.client, e)
	require.Equal(t, want.String(), k.dialed.Transport)
	agent.Accept.Call(t, k.server, agent.Latest)
	return k
}

var loopback = agent.Endpoint{Address: "127.0.0.1:0"}

func send(t *testing.T, from, to *agent.Process, sent, read int64) {
	t.Helper()
	agent.Send.Call(t, from, agent.Transfer{Bytes: sent})
	agent.Receive.Call(t, to, agent.Transfer{Bytes: read})
}

func connsOf(p *agent.Process, flags ...string) outcome {
	return runInProcess(append([]string{"conns", strconv.Itoa(p.PID)}, flags...)...)
}

func look(t *testing.T, p *agent.Process) inspect.Process {
	t.Helper()
	got := connsOf(p, "--json")
	require.Equal(t, exitOK, got.status, got.stderr)
	r := decode[connsReport](t, got.stdout)
	require.Len(t, r.Processes, 1)
	require.Equal(t, p.PID, r.Processes[0].PID)
	return r.Processes[0]
}

// awaitConn waits until the process's only connection has a line of text that matches.
func awaitConn(t *testing.T, p *agent.Process, pattern string) {
	t.Helper()
	line := regexp.MustCompile(`MOVES\n` + strings.ReplaceAll(pattern, " ", " +") + `.*\n\n`)
	testkit.EventuallyNoError(t, func() error {
		if got := connsOf(p); !line.MatchString(got.stdout) {
			return fmt.Errorf("%q does not match:\n%s%s", line, got.stdout, got.stderr)
		}
		return nil
	})
}

func TestConnsOnEachTransport(t *testing.T) {
	atEachSite(t, func(t *testing.T, s site) {
		if !slices.Contains(s.transports, sdp.RDMA) {
			onLoopback(t)
		}
		for _, transport := range s.transports {
			t.Run(transport.String(), func(t *testing.T) {
				e := agent.Endpoint{Address: net.JoinHostPort(s.host, "0"), Transports: []sdp.Transport{transport}}
				k := link(t, agent.Listen, e, transport)
				send(t, k.client, k.server, 1000, 700)
				send(t, k.server, k.client, 50, 50)

				// A queue is unread bytes at the reader's end. Shared memory has one ring, which the writer shows too.
				kind, unsent := map[sdp.Transport]string{
					sdp.TCP: "tcp tcp-only -", sdp.SharedMemory: "shm - -", sdp.RDMA: `rdma - \w+`, sdp.Rsocket: `rsocket - \w+`,
				}[transport], "0 B"
				if transport == sdp.SharedMemory {
					unsent = "300 B"
				}
				awaitConn(t, k.client, fmt.Sprintf("%v %v established %s 50 B 1000 B 0 B %s", k.dialed.Local, k.dialed.Remote, kind, unsent))
				awaitConn(t, k.server, fmt.Sprintf("%v %v established %s 700 B 50 B 300 B 0 B", k.dialed.Remote, k.dialed.Local, kind))

				server := look(t, k.server)
				require.Len(t, server.Listeners, 1)
				assert.Equal(t, k.dialed.Remote, server.Listeners[0].Address)
				assert.Equal(t, []string{transport.String()}, server.Listeners[0].Transports)
				assert.Len(t, server.Listeners[0].Lacks, len(allTransports)-1)
				assert.Equal(t, "accepted", server.Conns[0].Role)
				pins := transport == sdp.RDMA || transport == sdp.Rsocket
				assert.Equal(t, pins, server.Conns[0].PinnedBytes > 0)
				assert.GreaterOrEqual(t, server.PinnedBytes, server.Conns[0].PinnedBytes)

				agent.Send.Call(t, k.client, agent.Transfer{Then: agent.CloseWrite})
				agent.Drain.Call(t, k.server, agent.Latest)
				awaitConn(t, k.client, `\S+ \S+ write-ended `+kind+" 50 B 1000 B 0 B 0 B")
				awaitConn(t, k.server, `\S+ \S+ read-ended `+kind+" 1000 B 50 B 0 B 0 B")

				agent.Close.Call(t, k.server, agent.Latest)
				assert.Empty(t, look(t, k.server).Conns)
			})
		}
	})
}

func TestConnsSaysWhyAConnectionIsOnTCP(t *testing.T) {
	onLoopback(t)
	t.Run("fallback", func(t *testing.T) {
		k := link(t, agent.ListenPlain, loopback, sdp.TCP)
		require.Equal(t, []string{"no-listener"}, k.dialed.Fallbacks)
		send(t, k.client, k.server, 10, 10)
		awaitConn(t, k.client, fmt.Sprintf("%v %v established tcp no-listener - 0 B 10 B", k.dialed.Local, k.dialed.Remote))
		assert.EqualValues(t, 1, look(t, k.client).Totals.Fallbacks["no-listener"])

		got := sdpctl(t, "conns", "--summary", strconv.Itoa(k.client.PID))
		assert.Equal(t, outcome{stdout: "" +
			"TRANSPORT  REASON       CONNECTIONS  READ  WRITTEN\n" +
			"tcp        no-listener  1            0 B   10 B\n"}, got)

		got = connsOf(k.server)
		assert.Equal(t, exitFailed, got.status)
		assert.Contains(t, got.stderr, "no listener or connection of this library's")
	})
	t.Run("rule", func(t *testing.T) {
		k := link(t, agent.Listen, agent.Endpoint{Address: "[::1]:0"}, sdp.TCP, agent.WithEnv("SDP_RULES=dial * tcp"))
		awaitConn(t, k.client, `\[::1\]:\d+ \S+ established tcp rule`)
		awaitConn(t, k.server, `\[::1\]:\d+ \S+ established tcp client`)
	})
}

func TestConnsOfAllProcesses(t *testing.T) {
	onLoopback(t)
	k := link(t, agent.Listen, loopback, sdp.SharedMemory, agent.WithEnv("SDP_INSPECT=off"))
	other := link(t, agent.ListenPlain, loopback, sdp.TCP)
	k.server.Stop()

	got := sdpctl(t, "conns", "--json")
	require.Equal(t, exitOK, got.status, got.stderr)
	listed := map[int][]inspect.Conn{}
	for _, p := range decode[connsReport](t, got.stdout).Processes {
		listed[p.PID] = p.Conns
	}
	assert.NotContains(t, listed, k.client.PID)
	assert.NotContains(t, listed, other.server.PID)
	assert.Len(t, listed[other.client.PID], 1)
	require.Len(t, listed[k.server.PID], 1, "of the stopped process")
	assert.Nil(t, listed[k.server.PID][0].ReceiveQueue, "which only the hidden peer could tell")

	got = connsOf(k.client)
	assert.Equal(t, exitFailed, got.status)
	assert.Contains(t, got.stderr, "SDP_INSPECT=off")

	other.client.Kill()
	assert.Equal(t, outcome{stderr: fmt.Sprintf("sdpctl conns: process %d: there is no such process\n", other.client.PID), status: exitFailed}, connsOf(other.client))
}

func TestConnsRefusesAnotherUser(t *testing.T) {
	onLoopback(t)
	if os.Geteuid() != 0 {
		testkit.Need(t, "root", os.ErrPermission)
	}
	// Go builds the binary in a folder that other users can't read.
	folder := t.TempDir()
	binary := filepath.Join(folder, "sdpctl")
	code, err := os.ReadFile("/proc/self/exe")
	require.NoError(t, errors.Join(err, os.WriteFile(binary, code, 0o755),
		os.Chmod(binary, 0o755), os.Chmod(folder, 0o755), os.Chmod(filepath.Dir(folder), 0o755)))
	as := func(user uint32, cmd *exec.Cmd) *exec.Cmd {
		cmd.Path, cmd.Dir = binary, folder
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: user}, Pdeathsig: syscall.SIGKILL}
		return cmd
	}
	const owner, stranger = 65534, 65533
	k := link(t, agent.ListenPlain, loopback, sdp.TCP, func(_ *testing.T, cmd *exec.Cmd) { as(owner, cmd) })
	pid, address := strconv.Itoa(k.client.PID), k.dialed.Local.String()

	assert.Contains(t, connsOf(k.client).stdout, address)
	assert.Contains(t, complete(t, as(owner, program(t, nil, "conns", pid))).stdout, address)

	got := complete(t, as(stranger, program(t, nil, "conns", pid)))
	assert.Equal(t, exitFailed, got.status)
	assert.Empty(t, got.stdout)
	assert.Contains(t, got.stderr, "process "+pid+": permission denied")

	got = complete(t, as(stranger, program(t, nil, "conns")))
	assert.Equal(t, exitOK, got.status)
	assert.Contains(t, got.stdout, "No listener or connection is shown")
	assert.Empty(t, got.stderr)
}

// An eachWrite calls a function with each piece of output.
type eachWrite func(text string)

func (f eachWrite) Write(p []byte) (int, error) {
	f(string(p))
	return len(p), nil
}

func TestConnsWatchesRates(t *testing.T) {
	onLoopback(t)
	k := link(t, agent.Listen, loopback, sdp.SharedMemory)
	send(t, k.client, k.server, 5000, 5000)
	var looks []connsReport
	var stderr strings.Builder
	status := run([]string{"conns", strconv.Itoa(k.client.PID), "--watch", "--json", "--interval=1ms", "--count=3"}, eachWrite(func(text string) {
		if looks = append(looks, decode[connsReport](t, text)); len(looks) == 1 {
			send(t, k.client, k.server, 1000, 1000)
		}
	}), &stderr)
	require.Equal(t, exitOK, status, stderr.String())
	require.Len(t, looks, 3)

	assert.Zero(t, looks[0].Summary[0].Rates)
	busy := looks[1].Processes[0].Conns[0].Rates
	assert.InEpsilon(t, 1000/looks[1].Time.Sub(looks[0].Time).Seconds(), *busy.Write, 0.1)
	assert.Zero(t, *busy.Read)
	assert.Equal(t, busy, looks[1].Summary[0].Rates)
	assert.Zero(t, *looks[2].Summary[0].Write)

	got := connsOf(k.client, "--watch", "--summary", "--interval=1ms", "--count=2")
	assert.Regexp(t, `^--- \d\d:\d\d:\d\d\n.*READ-RATE +WRITE-RATE\nshm .* - +-\n--- .*\n.*\nshm .* 0 B/s +0 B/s\n$`, got.stdout)
}

func TestConnsPrintsMetrics(t *testing.T) {
	onLoopback(t)
	k := link(t, agent.Listen, loopback, sdp.SharedMemory)
	send(t, k.client, k.server, 700, 700)
	agent.Close.Call(t, k.server, agent.Latest)
	agent.DialPlain.Call(t, k.client, agent.Endpoint{Network: "tcp", Address: k.dialed.Remote.String()})
	agent.Accept.Call(t, k.server, agent.Latest)

	got := connsOf(k.server, "--prometheus")
	require.Equal(t, exitOK, got.status, got.stderr)
	var names []string
	for line := range strings.Lines(got.stdout) {
		assert.Regexp(t, `^(# HELP \w+ .+|# TYPE \w+ (gauge|counter)|\w+\{\w+="[^"]*"(,\w+="[^"]*")*\} [\d.e+-]+)\n$`, line)
		if rest, ok := strings.CutPrefix(line, "# TYPE "); ok {
			names = append(names, strings.Fields(rest)[0])
		}
	}
	process := fmt.Sprintf(`{pid="%d",command="%s",`, k.server.PID, look(t, k.server).Command)
	for _, want := range []string{
		`sdpnet_connections{transport="tcp",reason="client"} 1`,
		`sdpnet_listeners{transport="shm"} 1`,
		`sdpnet_listeners{transport="rdma"} 0`,
		`sdpnet_accepted_total{transport="shm"} 1`,
		`sdpnet_accepted_total{transport="tcp"} 1`,
		`sdpnet_read_bytes_total{transport="shm"} 700`, // of a connection that has closed
		`sdpnet_moves_total{reason="restored"} 0`,
	} {
		assert.Contains(t, got.stdout, "\n"+strings.Replace(want, "{", process, 1)+"\n")
	}

	page, err := os.ReadFile("../../docs/conns.md")
	require.NoError(t, err)
	assert.Empty(t, slices.DeleteFunc(names, func(name string) bool { return strings.Contains(string(page), "`"+name+"`") }), "metrics that the manual lacks")
}

func TestProcessIDs(t *testing.T) {
	for _, text := range []string{"42", " 42\r\n", "\ufeff42", "042", "+42"} {
		pid, err := pidArgument([]string{text})
		require.NoError(t, err)
		assert.Equal(t, 42, pid)
	}
	for _, text := range []string{"", " ", "42\n43", "4.2", "0x2a", "-42"} {
		_, err := pidArgument([]string{text})
		assert.ErrorAs(t, err, new(usageError), text)
	}
}
