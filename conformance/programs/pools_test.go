//go:build unix

package programs

import (
	"bufio"
	"context"
	"database/sql"
	"encoding/binary"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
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
	checkPool(t, servePings, func(t *testing.T, n *network, address string, dial dialFunc) pool {
		client := redis.NewClient(&redis.Options{
			Addr: address, Dialer: dial, PoolSize: poolSize, MaxRetries: -1, DialTimeout: testkit.Timeout, ReadTimeout: testkit.Timeout,
		})
		return pool{
			Closer: client,
			ping:   func() error { return client.Ping(n.ctx).Err() },
			hold: func() io.Closer {
				c := client.Conn()
				require.NoError(t, c.Ping(n.ctx).Err())
				return c
			},
		}
	})
}

// serveMySQL greets a client as a MySQL server does, and answers every packet with OK.
func serveMySQL(c net.Conn) {
	// After the versions of the protocol and the server come the connection's id, the start of
	// the challenge, and the capabilities, of which we have only protocol 4.1.
	reply := "\x0a8.0\x00" + "\x01\x00\x00\x00" + "12345678\x00" + "\x00\x02"
	var header [4]byte // three bytes of length, and a sequence number
	for sequence := byte(0); ; sequence = header[3] + 1 {
		if _, err := c.Write(append([]byte{byte(len(reply)), 0, 0, sequence}, reply...)); err != nil {
			return
		}
		if _, err := io.ReadFull(c, header[:]); err != nil {
			return
		}
		if _, err := io.CopyN(io.Discard, c, int64(binary.LittleEndian.Uint32(header[:])&0xffffff)); err != nil {
			return
		}
		reply = "\x00\x00\x00\x02\x00\x00\x00"
	}
}

// The MySQL driver does the same. Package sql can't retry a command that has been sent.
func TestMySQLPoolDropsClosedConnections(t *testing.T) {
	checkPool(t, serveMySQL, func(t *testing.T, n *network, address string, dial dialFunc) pool {
		config := mysql.NewConfig()
		config.Net, config.Addr, config.DialFunc, config.Logger = "tcp", address, dial, &mysql.NopLogger{}
		connector, err := mysql.NewConnector(config)
		require.NoError(t, err)
		db := sql.OpenDB(connector)
		db.SetMaxIdleConns(poolSize)
		return pool{
			Closer: db,
			ping:   func() error { return db.PingContext(n.ctx) },
			hold: func() io.Closer {
				c, err := db.Conn(n.ctx)
				require.NoError(t, err)
				return c
			},
		}
	})
}

const poolSize = 5

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// A pool is a client that keeps up to poolSize idle connections.
type pool struct {
	io.Closer
	ping func() error
	hold func() io.Closer // takes a connection until it is closed
}

// checkPool requires a pool to keep its connections while they are open, and to use none that the server has closed.
func checkPool(t *testing.T, serve func(net.Conn), open func(t *testing.T, n *network, address string, dial dialFunc) pool) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		ln := n.listen()
		accepted := make(chan net.Conn, 2*poolSize)
		var servers sync.WaitGroup
		defer servers.Wait()
		defer ln.Close()
		servers.Go(func() {
			for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
				accepted <- c
				servers.Go(func() { serve(c) })
			}
		})

		dialled := make(chan net.Conn, 2*poolSize)
		client := open(t, n, ln.Addr().String(), func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := n.dial(ctx, network, address)
			dialled <- c
			return c, err
		})
		defer client.Close()
		var held []io.Closer
		for range poolSize {
			held = append(held, client.hold())
		}
		for _, c := range held {
			require.NoError(t, c.Close())
		}
		for range 3 * poolSize {
			require.NoError(t, client.ping())
		}
		require.EqualValues(t, poolSize, n.dialled.Load(), "connections that are open must be kept")

		for range poolSize {
			require.NoError(t, (<-accepted).Close())
		}
		for range poolSize {
			awaitEnd(t, <-dialled)
		}
		for range 3 * poolSize {
			require.NoError(t, client.ping())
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
