package gocmd

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestConnsListsAnUneditedProgram(t *testing.T) {
	u := newUser(t, files{"main.go": program(`ln, _ := net.Listen("tcp", "127.0.0.1:0")
	defer ln.Close()
	d, _ := net.Dial("tcp", ln.Addr().String())
	defer d.Close()
	a, _ := ln.Accept()
	defer a.Close()
	d.Write(make([]byte, 100))
	a.Read(make([]byte, 70))
	listing, _ := exec.Command(os.Args[1], "conns", strconv.Itoa(os.Getpid())).CombinedOutput()
	os.Stdout.Write(listing)`, "os", "os/exec", "strconv")})
	u.tool("build")
	listing := u.run(u.path("app"), sdpctl)
	assert.Regexp(t, `\n127.0.0.1:\d+ +shm,tcp `, listing)
	assert.Regexp(t, `established +shm +- +- +70 B +0 B +30 B`, listing)

	listing = u.with("SDP_TRANSPORTS=tcp").run(u.path("app"), sdpctl)
	assert.Regexp(t, `\n127.0.0.1:\d+ +tcp +rdma,rsocket,shm: not allowed`, listing)
	assert.Regexp(t, `established +tcp +tcp-only +- +70 B +0 B +30 B`, listing)
}
