package twohosts

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// An Identity is what limits the memory that a process may register.
type Identity struct {
	UID     int
	Memlock uint64
}

var identify = agent.Define("Identify", func(agent.None) (Identity, error) {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return Identity{os.Geteuid(), limit.Cur}, err
})

type transportKey struct{}

// serveHTTP checks each request's body, and answers "/N" with N bytes. Headers
// say what the server saw.
var serveHTTP = agent.DefineAction("ServeHTTP", func(id agent.ID) error {
	mux := http.NewServeMux()
	mux.HandleFunc("/{size}", func(w http.ResponseWriter, r *http.Request) {
		var received int64
		size, err := strconv.ParseInt(r.PathValue("size"), 10, 64)
		if err == nil {
			received, err = io.Copy(new(testkit.Stream), r.Body)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		w.Header().Set("Transport", r.Context().Value(transportKey{}).(sdp.Transport).String())
		w.Header().Set("Received", fmt.Sprint(received))
		w.Header().Set("Content-Length", fmt.Sprint(size))
		_, _ = io.CopyN(w, new(testkit.Stream), size) // the client counts them
	})
	server := &http.Server{Handler: mux, ConnContext: func(ctx context.Context, c net.Conn) context.Context {
		return context.WithValue(ctx, transportKey{}, sdp.TransportOf(c))
	}}
	httpServers.Store(id, server)
	go server.Serve(agent.ListenerOf(id)) //nolint:errcheck // it ends when the listener is closed
	return nil
})

var httpServers sync.Map // by the ID of the listener

// A Timed is a listener or a connection, and the time allowed for something on it.
type Timed struct {
	ID    agent.ID
	Limit time.Duration
}

// shutdown calls Shutdown on the server that serveHTTP started.
var shutdown = agent.DefineAction("Shutdown", func(listener Timed) error {
	ctx, cancel := context.WithTimeout(context.Background(), listener.Limit)
	defer cancel()
	server, _ := httpServers.Load(listener.ID)
	return server.(*http.Server).Shutdown(ctx)
})

// get makes a request on a connection, which the HTTP client then keeps.
var get = agent.DefineAction("Get", func(c Timed) error {
	client := http.Client{Timeout: c.Limit, Transport: &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return agent.FlowOf(c.ID).Conn, nil },
	}}
	response, err := client.Get("http://server.invalid/100")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = io.Copy(new(testkit.Stream), response.Body)
	return err
})

// A Post is an HTTP request, with the sizes of its body and of the response's.
type Post struct {
	Address  string
	Up, Down int64
}

// Posted is how a Post went.
type Posted struct {
	ClientTransport, ServerTransport string
	Up, Down                         int64 // the bytes that arrived intact
}

// post makes one request on a new connection, and closes the connection.
var post = agent.Define("Post", func(request Post) (reply Posted, err error) {
	client := http.Client{Transport: &http.Transport{DialContext: sdp.DialContext}}
	defer client.CloseIdleConnections()
	ctx := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{
		GotConn: func(info httptrace.GotConnInfo) { reply.ClientTransport = sdp.TransportOf(info.Conn).String() },
	})
	url := fmt.Sprintf("http://%s/%d", request.Address, request.Down)
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, url, io.LimitReader(new(testkit.Stream), request.Up))
	if err != nil {
		return reply, err
	}
	response, err := client.Do(r)
	if err != nil {
		return reply, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		why, _ := io.ReadAll(response.Body)
		return reply, fmt.Errorf("%s: %s", response.Status, why)
	}
	if reply.Down, err = io.Copy(new(testkit.Stream), response.Body); err != nil {
		return reply, err
	}
	reply.ServerTransport = response.Header.Get("Transport")
	reply.Up, err = strconv.ParseInt(response.Header.Get("Received"), 10, 64)
	return reply, err
})
