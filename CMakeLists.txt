cmake_minimum_required(VERSION 3.18)
project(commbackend LANGUAGES NONE)
