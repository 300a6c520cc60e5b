//go:build unix

package programs

import (
	"bufio"
	"context"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// servePings answers PING as Redis does, and every other command with an error, which a client
// takes for an old server. Each command has one line that starts with a star.
func servePings(c net.Conn) {
	for lines := bufio.NewScanner(c); lines.Scan(); {
		if !strings.HasPrefix(lines.Text(), "*") || !lines.Scan() || !lines.Scan() {
			continue
		}
		reply := "-ERR unknown command\r\n"
		if lines.Text() == "ping" {
			reply = "+PONG\r\n"
		}
		if _, err := io.WriteString(c, reply); err != nil {
			return
		}
	}
}

// go-redis peeks at an idle connection's descriptor before it takes that from its pool.
func TestRedisPoolDropsClosedConnections(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		const poolSize = 5
		ln := n.listen()
		accepted := make(chan net.Conn, 2*poolSize)
		var servers sync.WaitGroup
		defer servers.Wait()
		defer ln.Close()
		servers.Go(func() {
			for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
				accepted <- c
				servers.Go(func() { servePings(c) })
			}
		})

		dialled := make(chan net.Conn, 2*poolSize)
		client := redis.NewClient(&redis.Options{
			Addr: ln.Addr().String(), PoolSize: poolSize, MaxRetries: -1, DialTimeout: testkit.Timeout, ReadTimeout: testkit.Timeout,
			Dialer: func(ctx context.Context, network, address string) (net.Conn, error) {
				c, err := n.dial(ctx, network, address)
				dialled <- c
				return c, err
			},
		})
		defer client.Close()
		var held []*redis.Conn
		for range poolSize {
			held = append(held, client.Conn())
			require.NoError(t, held[len(held)-1].Ping(n.ctx).Err())
		}
		for _, c := range held {
			require.NoError(t, c.Close())
		}
		for range 3 * poolSize {
			require.NoError(t, client.Ping(n.ctx).Err())
		}
		require.EqualValues(t, poolSize, n.dialled.Load(), "connections that are open must be kept")

		for range poolSize {
			require.NoError(t, (<-accepted).Close())
		}
		for range poolSize {
			awaitEnd(t, <-dialled)
		}
		for range 3 * poolSize {
			require.NoError(t, client.Ping(n.ctx).Err())
		}
		assert.EqualValues(t, poolSize+1, n.dialled.Load())
	})
}

// awaitEnd waits until the peer's close has arrived, which over RDMA takes a moment.
func awaitEnd(t *testing.T, c net.Conn) {
	require.NoError(t, c.SetReadDeadline(time.Now().Add(testkit.Timeout)))
	_, err := c.Read(make([]byte, 1))
	require.Equal(t, io.EOF, err)
}
